//! `offramp-ingestor`: the same as `offramp run --only ingestor`.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

offramp_kafka::limit_unpacking!();

fn main() -> std::process::ExitCode {
    offramp_runtime::main(offramp_runtime::Service::Ingestor, offramp_ingestor::run)
}
