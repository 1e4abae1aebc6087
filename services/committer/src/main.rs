//! `offramp-committer`: the same as `offramp run --only committer`.

fn main() -> std::process::ExitCode {
    offramp_runtime::main(offramp_runtime::Service::Committer, offramp_committer::run)
}
