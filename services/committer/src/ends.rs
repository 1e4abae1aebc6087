//! Finds where each partition's log ends, and where the leader epoch that was last read ends in it.
//! The committer needs both to detect a truncated log.
//!
//! A leader that has been replaced may go on answering with its old end, and no error. That would
//! look like a truncation, so an answer counts only if its leader epoch is the newest known.

use std::collections::{BTreeMap, HashMap};

use offramp_core::{Checkpoint, Offset, Partition, TopicId};
use offramp_kafka::Bound;
use tracing::debug;

use crate::CommitterService;
use crate::round::RoundError;
use crate::views::OffsetViews;

#[derive(Default)]
pub(crate) struct LogEnds(HashMap<Partition, KnownEnd>);

/// The last accepted answer for a partition.
struct KnownEnd {
    topic_id: TopicId,
    end: Offset,
    leader_epoch: Option<i32>,
    /// Where earlier epochs end in this leader's log, as far as it has been asked.
    epoch_ends: BTreeMap<i32, Offset>,
}

impl LogEnds {
    /// Reads the log ends, leaving out the partitions whose current leader has not answered.
    /// `views` must be read before this, or an offset in it could lie past the end of a healthy
    /// log.
    pub async fn read(
        &mut self,
        committer: &CommitterService,
        partitions: &BTreeMap<Partition, TopicId>,
        (views, checkpoint): (&OffsetViews, Option<&Checkpoint>),
    ) -> Result<BTreeMap<Partition, Offset>, RoundError> {
        let CommitterService { cx, queue, cluster, .. } = committer;
        let list = Vec::from_iter(partitions.keys().cloned());
        let mut listed = cluster.offsets_with_epochs(&list, Bound::End).await?;
        let (mut ends, mut ended_epochs, mut met_old_leader) =
            (BTreeMap::new(), BTreeMap::new(), false);
        for (partition, &topic_id) in partitions {
            let Some((end, leader_epoch)) = listed.remove(partition) else { continue };
            // A re-created topic counts its leader epochs from zero again, so an earlier epoch is
            // compared only if the topic id is the same.
            let is_same = |id: TopicId| id == topic_id && id != TopicId::default();
            let states = [
                checkpoint.and_then(|all| all.partition(partition)).map(|of| &of.unfinished),
                views.metadata(partition).map(|of| &of.unfinished),
                views.stored(partition),
            ];
            let newest = states.into_iter().flatten().max_by_key(|of| of.recency());
            let read = newest.filter(|of| is_same(of.topic_id)).and_then(|of| of.read_end);
            let read_epoch = read.map(|read| read.leader_epoch);
            let known = self.0.get_mut(partition).filter(|known| is_same(known.topic_id));
            let highest = read_epoch.max(known.as_ref().and_then(|known| known.leader_epoch));
            if leader_epoch.is_some() && leader_epoch < highest {
                debug!(
                    leader_epoch,
                    highest, "ignoring the end of {partition} from a replaced leader"
                );
                met_old_leader = true;
                continue;
            }
            let known = known.filter(|known| known.leader_epoch == leader_epoch);
            let epoch_ends = known.map(|of| std::mem::take(&mut of.epoch_ends)).unwrap_or_default();
            if let Some(epoch) = read_epoch.filter(|_| read_epoch < leader_epoch)
                && !epoch_ends.contains_key(&epoch)
            {
                ended_epochs.insert(partition.clone(), epoch);
            }
            self.0.insert(partition.clone(), KnownEnd { topic_id, end, leader_epoch, epoch_ends });
            ends.insert(partition.clone(), end);
        }
        if met_old_leader {
            cluster.forget_leaders().await?;
        }

        let answers =
            offramp_kafka::epoch_ends(&cx.config.kafka, &queue.ingest_group, &ended_epochs).await?;
        for (partition, epoch) in ended_epochs {
            match (answers.get(&partition), self.0.get_mut(&partition)) {
                (Some(end), Some(known)) => {
                    known.epoch_ends.insert(epoch, end.unwrap_or(Offset::MAX));
                }
                // The log's end alone could place a truncation too high.
                _ => drop(ends.remove(&partition)),
            }
        }
        Ok(ends)
    }

    pub fn epoch_ends(&self, partition: &Partition) -> Option<&BTreeMap<i32, Offset>> {
        self.0.get(partition).map(|known| &known.epoch_ends)
    }

    /// Forgets a deleted partition, and returns its last known end.
    pub fn take(&mut self, partition: &Partition) -> Option<Offset> {
        self.0.remove(partition).map(|known| known.end)
    }
}
