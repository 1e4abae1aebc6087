//! `offramp-prioritizer`: the same as `offramp run --only prioritizer`.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    offramp_runtime::main(offramp_runtime::Service::Prioritizer, offramp_prioritizer::run)
}
