//! `offramp-console`: the same as `offramp run --only console`.

use offramp_runtime::{ProcessArgs, Service};

fn main() -> std::process::ExitCode {
    let args = ProcessArgs::parse_for(Service::Console);
    offramp_runtime::block_on(async {
        let config = args.loader().load()?;
        let queues = args.queues(&config)?;
        let cx = offramp_runtime::start(&args, config).await?;
        offramp_console::run(cx, queues, true).await
    })
}
