//! The `offramp-lag-monitor` program, which measures queues and publishes the replica counts that
//! they need. It does the same as `offramp run --only lag-monitor`.

use offramp_kafka::Cluster;
use offramp_store::Stores;

fn main() -> std::process::ExitCode {
    offramp_runtime::main(
        offramp_runtime::Service::LagMonitor,
        |config| Ok((Stores::new(config), Cluster::new(&config.kafka)?)),
        |cx, queue, (stores, cluster)| offramp_lag_monitor::run(cx, queue, stores, cluster),
    )
}
