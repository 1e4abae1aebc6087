//! The state with which a partition was opened, as far as its messages are not read again yet.

use std::sync::Arc;

use crate::{Histories, Offset, Offsets, PartitionCheckpoint, RetryState, UnfinishedOffsets};

#[derive(Debug)]
pub(super) struct Restored {
    pub offsets: Offsets,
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
            in_doubt,
            histories: Arc::unwrap_or_clone(histories),
            end: unfinished.furthest().max(unfinished.committed_ahead),
            offsets: unfinished.offsets,
        }
    }

    /// Takes the history of a message that has been read again.
    pub fn take_history(&mut self, offset: Offset) -> Option<RetryState> {
        self.histories.remove(&offset).map(Arc::unwrap_or_clone)
    }

    /// Drops the histories that the cursor has passed, and returns their offsets. Their messages
    /// were read under an earlier prioritizer, or their records are gone.
    pub fn drop_passed(&mut self, unread: &UnfinishedOffsets) -> Vec<Offset> {
        let ahead = self.histories.split_off(&unread.position());
        std::mem::replace(&mut self.histories, ahead).into_keys().collect()
    }

    pub fn is_used_up(&self, unread: &UnfinishedOffsets) -> bool {
        self.histories.is_empty() && unread.position() >= self.end
    }
}
