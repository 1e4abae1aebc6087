//! Handles retired partitions: those that have state in Redis, but that the queue no longer reads.
//!
//! Their staged messages still run, but no ingestor fetches those that are set aside. If the topic was only removed from the settings, that work is
//! committed as usual, so it does not run again when the topic comes back. If the topic was
//! deleted, the loss is reported and the state removed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use offramp_core::{Checkpoint, Delivery, Partition, PartitionCheckpoint, TopicId};
use offramp_kafka::Catalog;
use offramp_store::{PartitionOpening, RoundStart, new_token};
use tokio::time::Instant;
use tracing::warn;

use crate::ends::LogEnds;
use crate::round::RoundError;
use crate::views::OffsetViews;
use crate::{CommitterService, notices};

/// How long a topic must be missing to count as deleted. A broker that has just started may not
/// know every topic yet.
const DELETED_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct RetiredPartitions {
    /// The retired partitions whose topic exists, and whose offsets are therefore still committed.
    pub kept: BTreeMap<Partition, TopicId>,
    /// The retired partitions that are missing from Kafka, and since when.
    absent: HashMap<Partition, Instant>,
    /// The partitions whose deletion has been reported, and that have not come back.
    pub deleted: BTreeSet<Partition>,
}

impl RetiredPartitions {
    /// Whether some partition's state has yet to be removed.
    pub fn has_absent(&self) -> bool {
        !self.absent.is_empty()
    }

    /// Finds the retired partitions. Returns true if there is a new one to commit, in which case
    /// `views` lacks its offset and must be read again.
    pub async fn update(
        &mut self,
        committer: &CommitterService,
        catalog: &Catalog,
        views: &OffsetViews,
    ) -> Result<bool, RoundError> {
        let CommitterService { queue, cluster, .. } = committer;
        let retired = Vec::from_iter(views.progress.keys().filter(|of| is_retired(of, catalog)));
        let topics = retired.iter().map(|partition| partition.topic.to_string()).collect();
        let found =
            if retired.is_empty() { Catalog::default() } else { cluster.topics(topics).await? };
        let (kept_before, absent_before) =
            (std::mem::take(&mut self.kept), std::mem::take(&mut self.absent));
        for partition in retired {
            match found.partitions.get(partition) {
                // Under at-most-once a commit lets more messages run instead of recording finished
                // ones, so a retired partition is not committed.
                Some(_) if queue.delivery == Delivery::AtMostOnce => {}
                Some(&id) => drop(self.kept.insert(partition.clone(), id)),
                // A topic that the settings name is waited for, and reported as missing.
                None if catalog.unusable.contains_key(&*partition.topic) => {}
                None if is_retired(partition, &found) => {
                    let since = absent_before.get(partition).copied().unwrap_or_else(Instant::now);
                    self.absent.insert(partition.clone(), since);
                }
                None => {}
            }
        }
        self.deleted
            .retain(|of| !catalog.partitions.contains_key(of) && !self.kept.contains_key(of));
        Ok(self.kept.keys().any(|partition| !kept_before.contains_key(partition)))
    }

    /// Reports the partitions that were deleted, and removes each one's state once it has no staged
    /// messages left.
    pub async fn remove_deleted(
        &mut self,
        committer: &CommitterService,
        ends: &mut LogEnds,
    ) -> Result<(), RoundError> {
        let store = &committer.store;
        let deleted = self.absent.iter().filter(|(_, since)| since.elapsed() >= DELETED_AFTER);
        let deleted = Vec::from_iter(deleted.map(|(partition, _)| partition.clone()));
        if deleted.is_empty() {
            return Ok(());
        }
        let (cursors, mut unread) = (store.all_cursors().await?, BTreeMap::<&str, u64>::new());
        for partition in deleted.iter().filter(|of| !self.deleted.contains(of)) {
            let known = cursors.get(partition).zip(ends.take(partition));
            *unread.entry(&partition.topic).or_default() +=
                known.map_or(0, |(cursor, end)| cursor.unread(end));
        }
        for (topic, unread) in unread {
            let notice = notices::topic_deleted(topic, unread, store.now());
            warn!("{}", notice.message);
            store.notify(&notice).await?;
        }
        self.deleted.extend(deleted.iter().cloned());
        store.close(&deleted).await?;
        Ok(())
    }
}

/// Opens those retired partitions afresh whose messages wait for what will never come: an ingestor
/// to fetch them, or under at-most-once a release. That drops the messages from Redis. They stay
/// unfinished in Kafka, and run if their topic comes back.
pub(crate) async fn drop_stranded(
    committer: &CommitterService,
    round: &RoundStart,
    catalog: &Catalog,
    (views, checkpoint): (&OffsetViews, Option<&Checkpoint>),
) -> Result<(), RoundError> {
    for (partition, progress) in &views.progress {
        let is_stranded = progress.release_request.is_some() || progress.needs_ingestor;
        if !is_stranded || !is_retired(partition, catalog) {
            continue;
        }
        let saved = checkpoint.and_then(|all| all.partition(partition));
        let opening = PartitionOpening {
            partition: partition.clone(),
            replaces: Some(progress.unfinished.generation),
            state: PartitionCheckpoint::newest(saved, &progress.unfinished),
            epoch: new_token(),
            after_loss: false,
        };
        committer.store.open(&[opening], Some(round)).await?;
        warn!("{partition} is no longer one of the queue's, so what was read of it will not run");
    }
    Ok(())
}

fn is_retired(partition: &Partition, catalog: &Catalog) -> bool {
    !catalog.partitions.contains_key(partition)
        && catalog.hidden().all(|topic| topic != &*partition.topic)
}
