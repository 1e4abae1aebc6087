//! Where the partitions' logs end.
//!
//! A leader that has been replaced may go on answering with its old end, and no error. That would
//! look like a truncated log, so an answer counts only if its leader epoch is the newest known.

use std::collections::{BTreeMap, HashMap};

use offramp_core::{Offset, Partition, TopicId};
use offramp_kafka::Bound;
use tracing::debug;

use crate::Committer;
use crate::round::RoundError;
use crate::views::OffsetViews;

#[derive(Default)]
pub(crate) struct Ends(HashMap<Partition, Known>);

/// The last answer that counted.
struct Known {
    topic_id: TopicId,
    end: Offset,
    leader_epoch: Option<i32>,
}

impl Ends {
    /// Leaves out the partitions whose present leader has not answered. `sides` must be read first.
    pub async fn read(
        &mut self,
        committer: &Committer,
        partitions: &BTreeMap<Partition, TopicId>,
        views: &OffsetViews,
    ) -> Result<BTreeMap<Partition, Offset>, RoundError> {
        let Committer { store, cluster, .. } = committer;
        let list = Vec::from_iter(partitions.keys().cloned());
        let staged_epochs = store.leader_epochs(&list).await?;
        let mut listed = cluster.offsets_with_epochs(&list, Bound::End).await?;
        let (mut ends, mut met_old_leader) = (BTreeMap::new(), false);
        for ((partition, &topic_id), staged) in partitions.iter().zip(staged_epochs) {
            let Some((end, leader_epoch)) = listed.remove(partition) else { continue };
            // A topic that is made again counts its epochs from zero, and only its id shows that.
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
            self.0.insert(partition.clone(), Known { topic_id, end, leader_epoch });
            ends.insert(partition.clone(), end);
        }
        if met_old_leader {
            cluster.forget_leaders().await?;
        }
        Ok(ends)
    }

    /// Forgets a partition that is gone, and gives where it was last seen to end.
    pub fn take(&mut self, partition: &Partition) -> Option<Offset> {
        self.0.remove(partition).map(|known| known.end)
    }
}
