//! `offramp-ingestor`, the ingestor as a program of its own. It does the same as
//! `offramp run --only ingestor`.

use offramp_kafka::Cluster;
use offramp_store::Stores;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

offramp_kafka::limit_unpacking!();

fn main() -> std::process::ExitCode {
    offramp_runtime::main(
        offramp_runtime::Service::Ingestor,
        |config| Ok((Stores::new(config), Cluster::new(&config.kafka)?)),
        |cx, queue, (stores, cluster)| offramp_ingestor::run(cx, queue, stores, cluster),
    )
}
