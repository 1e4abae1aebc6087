//! `offramp-prioritizer`, the prioritizer as a program of its own. It does the same as
//! `offramp run --only prioritizer`.

use offramp_store::Stores;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    offramp_runtime::main(
        offramp_runtime::Service::Prioritizer,
        |config| Ok(Stores::new(config)),
        offramp_prioritizer::run,
    )
}
