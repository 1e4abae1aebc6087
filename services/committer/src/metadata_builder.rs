//! Builds the metadata that is committed with each offset. Besides the unfinished offsets, it
//! records when the partition was last resumed, so that restoring an old Redis snapshot cannot
//! bring back a pause.

use offramp_core::{Commit, CommitMetadata, Partition, Pauses, Timestamp, UnfinishedOffsets};
use offramp_store::RoundStart;
use tracing::info;

use crate::CommitterService;
use crate::round::RoundError;
use crate::views::OffsetViews;

/// Builds the commit metadata for one round of the committer.
pub(crate) struct MetadataBuilder<'a> {
    queue: &'a str,
    views: &'a OffsetViews,
    start: &'a RoundStart,
    pauses: Pauses,
    awaits_offsets: bool,
}

impl<'a> MetadataBuilder<'a> {
    /// Reads the pauses, and lifts those that an older state of Redis has brought back.
    pub async fn new(
        committer: &'a CommitterService,
        start: &'a RoundStart,
        views: &'a OffsetViews,
        awaits_offsets: bool,
    ) -> Result<Self, RoundError> {
        let CommitterService { store, queue, .. } = committer;
        let pauses = store.pauses().await?;
        let builder = Self { queue: &queue.name, views, start, pauses, awaits_offsets };
        let was_resumed = |partition: &&Partition| {
            builder.is_paused(partition) && builder.unpaused_at(partition) > start.pauses_at
        };
        let resumed = Vec::from_iter(views.commits.keys().filter(was_resumed));
        // The time of the last change is read again, because an operator may have paused since the
        // round began, and that pause must stay.
        if !resumed.is_empty() && store.begin_round().await?.pauses_at == start.pauses_at {
            store.lift_pauses(&resumed).await?;
            info!("Redis has come back with a pause that was lifted since, so it is lifted again");
        }
        Ok(builder)
    }

    pub fn build(&self, partition: &Partition, unfinished: &UnfinishedOffsets) -> CommitMetadata {
        let (committed, changed) = (self.unpaused_at(partition), self.start.pauses_at);
        // A pause that is newer than the last resume clears the resume time, so that the pause is
        // not lifted if Redis goes back to an older state.
        let is_paused_anew = self.is_paused(partition) && changed >= committed;
        CommitMetadata {
            awaits_offsets: self.awaits_offsets,
            unpaused_at: if is_paused_anew { Timestamp(0) } else { committed.max(changed) },
            ..CommitMetadata::new(self.queue, unfinished.clone())
        }
    }

    /// Whether the metadata in Kafka is out of date, even if its offsets are not.
    pub fn is_outdated(&self, partition: &Partition) -> bool {
        self.committed(partition).is_some_and(|old| *old != self.build(partition, &old.unfinished))
    }

    fn committed(&self, partition: &Partition) -> Option<&CommitMetadata> {
        self.views.commits.get(partition).and_then(|Commit { metadata, .. }| metadata.as_ref())
    }

    fn unpaused_at(&self, partition: &Partition) -> Timestamp {
        self.committed(partition).map_or(Timestamp(0), |metadata| metadata.unpaused_at)
    }

    fn is_paused(&self, partition: &Partition) -> bool {
        self.start.paused || self.pauses.limit(partition) < i64::MAX
    }
}
