//! `offramp-worker`: the same as `offramp run --only worker`.

fn main() -> std::process::ExitCode {
    offramp_runtime::main(offramp_runtime::Service::Worker, offramp_worker::serve)
}
