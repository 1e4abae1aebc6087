//! What the workers must know of the group's offsets, to prune receipts and to notice a replay.

use std::collections::BTreeMap;

use offramp_config::Queue;
use offramp_core::{Cause, Delivery, Partition, Standing, Step, Timestamp};
use offramp_protocol::Confirmed;

/// What Kafka holds once it has taken the commits of these steps.
pub(crate) fn of<E>(
    steps: &BTreeMap<Partition, Step>,
    stored: &BTreeMap<Partition, Standing>,
    failed: &BTreeMap<Partition, E>,
) -> BTreeMap<Partition, Confirmed> {
    let confirmed = |(partition, step): (&Partition, &Step)| {
        let standing = match step {
            Step::Commit(standing) | Step::Open(standing, _) => standing,
            Step::Rest => stored.get(partition)?,
            _ => return None,
        };
        (!failed.contains_key(partition)).then(|| (partition.clone(), standing.into()))
    };
    steps.iter().filter_map(confirmed).collect()
}

/// Receipts outlive both Redis and the group's offsets, and workers tell a replay by its newer
/// generation. So one that has no predecessor to count on from takes the time as its number.
pub(crate) fn date_new_generations(
    queue: &Queue,
    steps: &mut BTreeMap<Partition, Step>,
    now: Timestamp,
) {
    if queue.delivery != Delivery::ExactlyOnce {
        return;
    }
    for step in steps.values_mut() {
        if let Step::Open(standing, Cause::New | Cause::Adopted | Cause::Recreated) = step {
            standing.generation = standing.generation.max((now.0 / 1000) as u32);
        }
    }
}
