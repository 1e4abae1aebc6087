//! What a commit's metadata says beside the unfinished offsets.

use offramp_core::{Commit, CommitMetadata, Partition, Pauses, Timestamp, UnfinishedOffsets};
use offramp_store::RoundStart;
use tracing::info;

use crate::Committer;
use crate::round::RoundError;
use crate::views::OffsetViews;

/// Makes the marks of one round.
pub(crate) struct MetadataBuilder<'a> {
    queue: &'a str,
    views: &'a OffsetViews,
    start: &'a RoundStart,
    pauses: Pauses,
    awaits_offsets: bool,
}

impl<'a> MetadataBuilder<'a> {
    /// Also lifts the pauses that an older state of Redis has brought back.
    pub async fn new(
        committer: &'a Committer,
        start: &'a RoundStart,
        views: &'a OffsetViews,
        awaits_offsets: bool,
    ) -> Result<Self, RoundError> {
        let Committer { store, queue, .. } = committer;
        let pauses = store.pauses().await?;
        let metadata_builder = Self { queue: &queue.name, views, start, pauses, awaits_offsets };
        let was_resumed = |of: &&Partition| {
            metadata_builder.is_paused(of) && metadata_builder.unpaused_at(of) > start.pauses_at
        };
        let resumed = Vec::from_iter(views.commits.keys().filter(was_resumed));
        // An operator may have paused since the round began.
        if !resumed.is_empty() && store.begin_round().await?.pauses_at == start.pauses_at {
            store.lift_pauses(&resumed).await?;
            info!("Redis has come back with a pause that was lifted since, so it is lifted again");
        }
        Ok(metadata_builder)
    }

    pub fn of(&self, partition: &Partition, unfinished: &UnfinishedOffsets) -> CommitMetadata {
        let (committed, changed) = (self.unpaused_at(partition), self.start.pauses_at);
        // A pause that is newer than the last resume must hold in whatever state Redis goes back to.
        let is_paused_anew = self.is_paused(partition) && changed >= committed;
        CommitMetadata {
            awaits_offsets: self.awaits_offsets,
            unpaused_at: if is_paused_anew { Timestamp(0) } else { committed.max(changed) },
            ..CommitMetadata::new(self.queue, unfinished.clone())
        }
    }

    /// Whether Kafka's mark is out of date, although its offsets are not.
    pub fn has_news(&self, partition: &Partition) -> bool {
        self.committed(partition).is_some_and(|old| *old != self.of(partition, &old.unfinished))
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
