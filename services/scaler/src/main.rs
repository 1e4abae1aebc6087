//! `offramp-scaler`: the same as `offramp run --only scaler`.

use offramp_runtime::{ProcessArgs, Service};
use offramp_scaler::Host;

fn main() -> std::process::ExitCode {
    let log_format = ProcessArgs::parse_for(Service::Scaler).log_format;
    let host = Host { log_format, ..Host::default() };
    offramp_runtime::main(Service::Scaler, |cx, queue| offramp_scaler::run(cx, queue, host.clone()))
}
