//! `offramp-prioritizer`: the same as `offramp run --only prioritizer`.

fn main() -> std::process::ExitCode {
    offramp_runtime::main(offramp_runtime::Service::Prioritizer, offramp_prioritizer::run)
}
