//! `offramp-ingestor`: the same as `offramp run --only ingestor`.

fn main() -> std::process::ExitCode {
    offramp_runtime::main(offramp_runtime::Service::Ingestor, offramp_ingestor::run)
}
