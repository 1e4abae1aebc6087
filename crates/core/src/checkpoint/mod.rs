//! The checkpoint: all that Kafka must know so that a loss of Redis undoes no decision.
//!
//! The prioritizer tells the committer of each partition's changes through the *journal*, a list in
//! Redis. The committer writes what differs from the last checkpoint to the queue's state topic.

mod journal;
mod partition;
mod terms;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::journal::{JournalEntry, JournalFollower};
pub use self::partition::{Histories, HistoryChanges, PartitionChange, PartitionCheckpoint};
pub use self::terms::Terms;
use crate::{Partition, PauseHistory};

/// A queue's state. Clones share the partitions, so keeping an older one costs only what differs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub partitions: BTreeMap<Partition, Arc<PartitionCheckpoint>>,
    pub pauses: PauseHistory,
}

/// What turns one checkpoint into another. A snapshot is the change from an empty one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckpointChange {
    /// `None` removes the partition.
    pub partitions: BTreeMap<Partition, Option<PartitionChange>>,
    pub pauses: Option<PauseHistory>,
}

impl Checkpoint {
    pub fn change_since(&self, old: &Self) -> CheckpointChange {
        let removed = old.partitions.keys().filter(|of| !self.partitions.contains_key(of));
        let mut partitions = BTreeMap::from_iter(removed.map(|of| (of.clone(), None)));
        for (partition, state) in &self.partitions {
            let before = old.partitions.get(partition);
            if before != Some(state) {
                let change = state.change_since(&before.cloned().unwrap_or_default());
                partitions.insert(partition.clone(), Some(change));
            }
        }
        let pauses = (self.pauses != old.pauses).then(|| self.pauses.clone());
        CheckpointChange { partitions, pauses }
    }

    pub fn apply(&mut self, change: CheckpointChange) {
        for (partition, change) in change.partitions {
            match change {
                Some(change) => {
                    Arc::make_mut(self.partitions.entry(partition).or_default()).apply(change);
                }
                None => drop(self.partitions.remove(&partition)),
            }
        }
        if let Some(pauses) = change.pauses {
            self.pauses = pauses;
        }
    }

    pub fn partition(&self, partition: &Partition) -> Option<&PartitionCheckpoint> {
        self.partitions.get(partition).map(Arc::as_ref)
    }
}
