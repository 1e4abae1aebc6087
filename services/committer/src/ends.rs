//! Finds where each partition's log ends, which the committer needs to detect a truncated log.
//!
//! A leader that has been replaced may go on answering with its old end, and no error. That would
//! look like a truncation, so an answer counts only if its leader epoch is the newest known.

use std::collections::{BTreeMap, HashMap};

use offramp_core::{Offset, Partition, TopicId};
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
}

impl LogEnds {
    /// Reads the log ends, leaving out the partitions whose current leader has not answered.
    /// `views` must be read before this, or an offset in it could lie past the end of a healthy
    /// log.
    pub async fn read(
        &mut self,
        committer: &CommitterService,
        partitions: &BTreeMap<Partition, TopicId>,
        views: &OffsetViews,
    ) -> Result<BTreeMap<Partition, Offset>, RoundError> {
        let CommitterService { store, cluster, .. } = committer;
        let list = Vec::from_iter(partitions.keys().cloned());
        let staged_epochs = store.leader_epochs(&list).await?;
        let mut listed = cluster.offsets_with_epochs(&list, Bound::End).await?;
        let (mut ends, mut met_old_leader) = (BTreeMap::new(), false);
        for ((partition, &topic_id), staged) in partitions.iter().zip(staged_epochs) {
            let Some((end, leader_epoch)) = listed.remove(partition) else { continue };
            // A re-created topic counts its leader epochs from zero again, so an earlier epoch is
            // compared only if the topic id is the same.
            let is_same = |id: TopicId| id == topic_id && id != TopicId::default();
            let stored = views.stored.get(partition);
            let staged = staged.filter(|_| stored.is_some_and(|stored| is_same(stored.topic_id)));
            let known = self.0.get(partition).filter(|known| is_same(known.topic_id));
            let newest = staged.max(known.and_then(|known| known.leader_epoch));
            if leader_epoch.is_some() && leader_epoch < newest {
                debug!(
                    leader_epoch,
                    newest, "ignoring the end of {partition} from a replaced leader"
                );
                met_old_leader = true;
                continue;
            }
            self.0.insert(partition.clone(), KnownEnd { topic_id, end, leader_epoch });
            ends.insert(partition.clone(), end);
        }
        if met_old_leader {
            cluster.forget_leaders().await?;
        }
        Ok(ends)
    }

    /// Forgets a deleted partition, and returns its last known end.
    pub fn take(&mut self, partition: &Partition) -> Option<Offset> {
        self.0.remove(partition).map(|known| known.end)
    }
}
