//! The state with which a partition was opened, as far as its messages are not staged again yet.
//!
//! A cursor is how far the ingestor has read for one priority, or for all of them together.

use std::sync::Arc;

use crate::{
    Histories, Offset, Offsets, PartitionCheckpoint, RestoredOffsets, RetryState, UnfinishedOffsets,
};

#[derive(Debug)]
pub(super) struct Restored {
    pub offsets: RestoredOffsets,
    /// Under at-most-once, the messages that may have run before.
    pub in_doubt: Offsets,
    pub histories: Histories,
    /// The offsets from here on are plainly unread.
    end: Offset,
}

impl Restored {
    pub fn new(
        PartitionCheckpoint { unfinished, in_doubt, histories }: PartitionCheckpoint,
    ) -> Self {
        Self {
            offsets: RestoredOffsets::new(&unfinished),
            in_doubt,
            histories: Arc::unwrap_or_clone(histories),
            end: unfinished.furthest().max(unfinished.committed_ahead),
        }
    }

    /// Takes the history of a message that has been staged again.
    pub fn take_history(&mut self, offset: Offset) -> Option<RetryState> {
        self.histories.remove(&offset).map(Arc::unwrap_or_clone)
    }

    /// Drops the histories that every cursor has passed, and returns their offsets. Their messages
    /// were staged under an earlier prioritizer, or their records are gone.
    pub fn drop_passed(&mut self, unstaged: &UnfinishedOffsets) -> Vec<Offset> {
        let ahead = self.histories.split_off(&unstaged.position());
        std::mem::replace(&mut self.histories, ahead).into_keys().collect()
    }

    pub fn is_used_up(&self, unstaged: &UnfinishedOffsets) -> bool {
        self.histories.is_empty() && unstaged.position() >= self.end
    }
}
