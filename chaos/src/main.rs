//! Breaks a running Offramp by a seeded schedule, and checks its promises. Internal.
//!
//! Like the tests, it knows Offramp only from outside: it compares what Kafka holds with what the
//! handler saw. The seed fixes the faults and their times, not how the processes interleave.

mod checker;
mod load;
mod schedule;
mod witness;
mod world;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum, value_parser};

use crate::world::World;

/// Runs real processes under steady load while killing and freezing them, losing Redis, restarting
/// Kafka and PostgreSQL and cutting connections. Prints a Markdown row, and fails if a promise broke.
///
/// It starts its own servers on loopback, so several runs can go side by side.
#[derive(Parser)]
struct Arguments {
    /// The queue's `delivery`
    #[arg(long, value_enum, default_value_t = Mode::AtLeastOnce)]
    mode: Mode,
    /// How many messages are produced, evenly over the time of the faults
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(100..=50_000_000))]
    messages: u64,
    /// How many faults there are
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    faults: u32,
    /// The mean time between faults, in milliseconds
    #[arg(long, default_value_t = 1800, value_parser = value_parser!(u64).range(100..=60_000))]
    every_ms: u64,
    /// Chooses the schedule; by default, a new one
    #[arg(long)]
    seed: Option<u64>,
    /// Spare Redis, the workers and their connections; then nothing may be repeated or lost
    #[arg(long)]
    spare: bool,
    /// Give the queue budgets so small that the backlog after each fault is set aside
    #[arg(long)]
    set_aside: bool,
    /// The program to break; by default, the `offramp` beside this one
    #[arg(long, value_name = "PATH", value_parser = |path: &str| std::fs::canonicalize(path))]
    offramp: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[expect(clippy::enum_variant_names, reason = "these are the setting's values")]
enum Mode {
    AtLeastOnce,
    AtMostOnce,
    ExactlyOnce,
}

impl Mode {
    fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().to_owned()
    }
}

fn main() -> ExitCode {
    let Arguments { mode, messages, faults, every_ms, seed, spare, set_aside, offramp } =
        Arguments::parse();
    let (seed, began) = (seed.unwrap_or_else(|| fastrand::u64(..1_000_000)), Instant::now());
    let (name, flag) =
        (mode.name(), " --spare".repeat(spare.into()) + &" --set-aside".repeat(set_aside.into()));
    eprintln!(
        "./run chaos --mode {name} --messages {messages} --faults {faults} \
         --every-ms {every_ms} --seed {seed}{flag}"
    );
    let every = Duration::from_millis(every_ms);
    let world = World::new(mode, (spare, set_aside), offramp);
    let struck =
        world.suffer(schedule::draw(seed, faults, every, mode, spare), messages, every * faults);
    world.settle();
    let verdict = checker::check(&world, messages, &struck);

    println!("| Mode | Seed | Messages | Faults | Seconds | Lost | Repeated |");
    println!("|---|---|---|---|---|---|---|");
    println!(
        "| `{name}{flag}` | {seed} | {messages} | {} | {} | {} | {} |",
        struck.len(),
        began.elapsed().as_secs(),
        verdict.lost,
        verdict.repeated,
    );
    if verdict.broken.is_empty() {
        return ExitCode::SUCCESS;
    }
    verdict.broken.iter().for_each(|promise| eprintln!("BROKEN: {promise}"));
    eprintln!("The processes' logs are in {}", world.save_logs().display());
    ExitCode::FAILURE
}
