//! The offsets at which a partition may have unfinished messages.
//!
//! Messages finish out of order, but Kafka commits a single offset. The committer commits the
//! lowest unfinished one and puts the whole set in the commit's metadata, so that finished messages
//! need not run again if Redis loses its state.

use crate::{Offset, Offsets, TopicId};

/// What is left to do in a partition, in a form that fits in the metadata of Kafka's commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnfinishedOffsets {
    /// Grows by one each time that the partition is moved by a seek, or its topic is re-created.
    pub generation: u32,
    pub topic_id: TopicId,
    /// The [`crate::CursorRules::hash`] that says which records belong to which cursor.
    pub rules_hash: u64,
    /// For each cursor (one per priority, or one for all), the offsets at which one of its records
    /// may be unfinished. The last range of each has no end.
    pub by_cursor: Vec<Offsets>,
    /// Under at-most-once, unfinished messages below this offset may have run. Otherwise zero.
    pub committed_ahead: Offset,
    /// Grows with each finished message, and so tells which of two states of a generation is newer.
    pub version: u64,
}

impl UnfinishedOffsets {
    /// A partition in which everything from `start` on is unfinished.
    pub fn at(start: Offset, generation: u32, topic_id: TopicId) -> Self {
        let by_cursor = vec![Offsets::from_start(start)];
        Self { generation, topic_id, rules_hash: 0, by_cursor, committed_ahead: 0, version: 0 }
    }

    /// The lowest unfinished offset.
    pub fn position(&self) -> Offset {
        self.by_cursor.iter().filter_map(Offsets::first).min().unwrap_or(0)
    }

    /// The offset to commit. Only under at-most-once is it past the position.
    pub fn commit(&self) -> Offset {
        self.position().max(self.committed_ahead)
    }

    /// Under at-most-once, what may have run and is not known to be finished.
    pub fn in_doubt(&self) -> Offsets {
        let mut offsets = Offsets::union(&self.by_cursor);
        offsets.remove_from(self.committed_ahead);
        offsets
    }

    /// The offset from which no message is finished.
    pub fn furthest(&self) -> Offset {
        self.by_cursor.iter().filter_map(Offsets::last_start).max().unwrap_or(0)
    }
}
