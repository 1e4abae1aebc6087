//! What the workers must know of the group's offsets, to prune receipts and to notice a replay.

use std::collections::BTreeMap;

use offramp_config::Queue;
use offramp_core::{CommitStep, Delivery, OpenCause, Partition, Timestamp, UnfinishedOffsets};
use offramp_protocol::Confirmed;

/// What Kafka holds once it has taken the commits of these steps.
pub(crate) fn of<E>(
    steps: &BTreeMap<Partition, CommitStep>,
    stored: &BTreeMap<Partition, UnfinishedOffsets>,
    failed: &BTreeMap<Partition, E>,
) -> BTreeMap<Partition, Confirmed> {
    let confirmed = |(partition, step): (&Partition, &CommitStep)| {
        let unfinished = match step {
            CommitStep::Commit(unfinished) | CommitStep::Open(unfinished, _) => unfinished,
            CommitStep::Nothing => stored.get(partition)?,
            _ => return None,
        };
        (!failed.contains_key(partition)).then(|| (partition.clone(), unfinished.into()))
    };
    steps.iter().filter_map(confirmed).collect()
}

/// Receipts outlive both Redis and the group's offsets, and workers tell a replay by its newer
/// generation. So one that has no predecessor to count on from takes the time as its number.
pub(crate) fn date_new_generations(
    queue: &Queue,
    steps: &mut BTreeMap<Partition, CommitStep>,
    now: Timestamp,
) {
    if queue.delivery != Delivery::ExactlyOnce {
        return;
    }
    for step in steps.values_mut() {
        if let CommitStep::Open(
            unfinished,
            OpenCause::New | OpenCause::Adopted | OpenCause::Recreated,
        ) = step
        {
            unfinished.generation = unfinished.generation.max((now.0 / 1000) as u32);
        }
    }
}
