//! `offramp-lag-monitor`: the same as `offramp run --only lag-monitor`.

fn main() -> std::process::ExitCode {
    offramp_runtime::main(offramp_runtime::Service::LagMonitor, offramp_lag_monitor::run)
}
