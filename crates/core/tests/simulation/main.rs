//! A whole queue, simulated from a seed: the real rules between models of Kafka, Redis and the
//! services, under crashes, zombies, lost replies, clock steps, losses of Redis's data and
//! changes of settings.
//!
//! `OFFRAMP_SIM_RUNS=5000` runs more seeds, and `OFFRAMP_SIM_SEED=17` replays one.

mod committer;
mod ingestor;
mod kafka;
mod prioritizer;
mod promises;
mod redis;
mod settings;
mod worker;
mod world;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use world::World;

const RUNS: u64 = 60;

/// What the default seeds must reach between them, or passing would prove little.
const RARE: [&str; 10] = [
    "a batch was copied",
    "a ticket outlived its edition",
    "a lost batch was noticed",
    "a run was recalled",
    "a message ran alone",
    "a chain was claimed",
    "a dead letter was written",
    "a zombie prioritizer was refused",
    "a partition was opened again",
    "a budget was full",
];

#[test]
fn the_promises_hold_under_faults() {
    let seeds = match number("OFFRAMP_SIM_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("OFFRAMP_SIM_RUNS").unwrap_or(RUNS),
    };
    let mut seen = BTreeSet::new();
    for seed in seeds.clone() {
        let mut world = World::new(seed);
        assert!(
            catch_unwind(AssertUnwindSafe(|| world.run())).is_ok(),
            "seed {seed} failed at step {}. Replay it with\n    \
             OFFRAMP_SIM_SEED={seed} cargo test -p offramp-core --test simulation",
            world.env.step,
        );
        seen.append(&mut world.env.promises.seen);
    }
    if seeds.count() as u64 >= RUNS {
        let missed: Vec<_> = RARE.iter().filter(|case| !seen.contains(*case)).collect();
        assert!(missed.is_empty(), "in no run did this happen: {missed:?}");
    }
}

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{variable} must be a whole number")))
}
