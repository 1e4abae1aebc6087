//! `offramp-console`: the same as `offramp run --only console`.

use offramp_kafka::Cluster;
use offramp_runtime::{ProcessArgs, Service};
use offramp_store::Stores;

fn main() -> std::process::ExitCode {
    let args = ProcessArgs::parse_for(Service::Console);
    offramp_runtime::block_on(async |process| {
        let config = args.loader().load()?;
        let queues = args.queues(&config)?;
        let cx = process.start(&args, config).await?;
        let (stores, cluster) = (Stores::new(&cx.config), Cluster::new(&cx.config.kafka)?);
        offramp_console::run(cx, queues, stores, cluster, true).await
    })
}
