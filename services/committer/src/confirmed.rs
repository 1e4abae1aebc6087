//! Prepares what exactly-once workers must know of the group's offsets. They use the confirmed
//! commits to prune their receipts, and a partition's generation (its life between two seeks or
//! re-creations) to notice a replay.

use std::collections::BTreeMap;

use offramp_config::Queue;
use offramp_core::{CommitStep, Delivery, OpenCause, Partition, Timestamp, UnfinishedOffsets};
use offramp_protocol::Confirmed;

/// The commits that Kafka holds after these steps, leaving out the partitions that `failed`.
pub(crate) fn after_steps<E>(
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

/// Under exactly-once, numbers a generation that has no known predecessor with the time in seconds.
/// Workers' receipts outlive both Redis and the group's offsets, and workers recognize a replay by
/// its higher generation, so the numbering must not restart from zero.
pub(crate) fn number_new_generations_by_time(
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
