//! The journal, through which the committer follows the exact state of each partition.
//!
//! Entries may get lost, since Redis drops a journal that nobody reads. Each names the entry before
//! it, so the committer notices, and asks the prioritizer to start again from whole states.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{PartitionChange, PartitionCheckpoint};
use crate::{Partition, Token, UnfinishedOffsets};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JournalEntry {
    pub partition: Partition,
    pub id: Token,
    /// The entry whose state this one changes. With `None` it changes an empty state.
    pub follows: Option<Token>,
    pub change: PartitionChange,
}

/// The state of each partition whose entries have all been seen, and the id of the last.
#[derive(Debug, Default)]
pub struct JournalFollower(BTreeMap<Partition, (Token, Arc<PartitionCheckpoint>)>);

impl JournalFollower {
    pub fn apply(&mut self, JournalEntry { partition, id, follows, change }: JournalEntry) {
        let mut state = match (follows, self.0.remove(&partition)) {
            (None, _) => Arc::default(),
            (Some(follows), Some((last, state))) if follows == last => state,
            _ => return,
        };
        Arc::make_mut(&mut state).apply(change);
        self.0.insert(partition, (id, state));
    }

    /// The partition's state, if it is known and at least as new as `stored`, which must have been
    /// read from Redis before the last entries were.
    pub fn state(
        &self,
        partition: &Partition,
        stored: &UnfinishedOffsets,
    ) -> Option<Arc<PartitionCheckpoint>> {
        let mut state = self.0.get(partition)?.1.clone();
        if state.unfinished.generation != stored.generation
            || state.unfinished.version < stored.version
        {
            return None;
        }
        if state.unfinished.committed_ahead < stored.committed_ahead {
            Arc::make_mut(&mut state).unfinished.keep_ahead_of(stored);
        }
        Some(state)
    }

    pub fn retain(&mut self, keeps: impl Fn(&Partition) -> bool) {
        self.0.retain(|partition, _| keeps(partition));
    }
}
