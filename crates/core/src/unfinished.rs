//! The offsets at which a partition may have unfinished messages.
//!
//! Messages finish out of order, but Kafka commits a single offset. The committer commits the
//! lowest unfinished one. It puts as much of the set as fits in the commit's metadata, and all of
//! it in the checkpoint, so that finished messages need not run again if Redis loses its state.

use crate::{Offset, Offsets, Priority, Timestamp, TopicId};

/// What is left to do in a partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnfinishedOffsets {
    /// Rises each time that the partition is moved by a seek, or its log is replaced or truncated.
    pub generation: u32,
    pub topic_id: TopicId,
    /// The [`crate::CursorRules::hash`] that says which records belong to which cursor.
    pub rules_hash: u64,
    /// For each cursor (one per priority, or one for all), the offsets at which one of its records
    /// may be unfinished. The last range of each has no end.
    pub by_cursor: Vec<Offsets>,
    /// Under at-most-once, no message from this offset on has run. Otherwise zero.
    pub committed_ahead: Offset,
    /// Rises with each finished message and each decision about one, and so tells which of two
    /// states of a generation is newer.
    pub version: u64,
    /// How far the log has been read, if the broker gives leader epochs.
    pub read_end: Option<ReadEnd>,
}

/// The furthest record that was read. If the log's records of its leader epoch now end before it,
/// the log has been truncated since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadEnd {
    /// The offset after that record.
    pub offset: Offset,
    pub leader_epoch: i32,
}

impl UnfinishedOffsets {
    /// What a version rises by when work restarts from an older state. A frozen committer may still
    /// hold a state of the abandoned run, with a version that nobody else has seen. That must count
    /// as older, or it would pass a key's later message while an earlier one runs again.
    pub const RESTART_STEP: u64 = 1 << 40;

    /// A partition in which everything from `start` on is unfinished.
    pub fn at(start: Offset, generation: u32, topic_id: TopicId) -> Self {
        let by_cursor = vec![Offsets::from_start(start)];
        Self { generation, topic_id, by_cursor, ..Self::default() }
    }

    /// Like [`Self::at`], for the generation that follows the highest known one.
    ///
    /// Generations count in seconds of the clock. A checkpoint and exactly-once's receipts may
    /// outlive both Redis and the group's offsets, and must then still be seen to be older.
    pub fn next_generation(
        start: Offset,
        topic_id: TopicId,
        highest: Option<u32>,
        now: Timestamp,
    ) -> Self {
        let generation = highest.map_or(0, |highest| highest + 1).max((now.0 / 1000) as u32);
        let version = highest.map_or(0, |_| Self::RESTART_STEP);
        Self { version, ..Self::at(start, generation, topic_id) }
    }

    /// Orders the states of one partition, the oldest first.
    pub fn recency(&self) -> (u32, u64) {
        (self.generation, self.version)
    }

    /// Whether an earlier run of the partition was abandoned, by a seek or a loss of Redis's state.
    pub fn has_restarted(&self) -> bool {
        self.version >= Self::RESTART_STEP
    }

    /// The lowest unfinished offset.
    pub fn position(&self) -> Offset {
        self.by_cursor.iter().filter_map(Offsets::first).min().unwrap_or(0)
    }

    /// The offset to commit. Only under at-most-once is it past the position.
    pub fn commit(&self) -> Offset {
        self.position().max(self.committed_ahead)
    }

    /// Under at-most-once, keeps the commit from moving backwards. The commit is ahead of the work
    /// there, and a prioritizer that has just taken over does not know by how much.
    pub fn keep_ahead_of(&mut self, other: &Self) {
        if other.generation == self.generation {
            self.committed_ahead = self.committed_ahead.max(other.committed_ahead);
        }
    }

    /// The offsets that any of the cursors has.
    pub fn all(&self) -> Offsets {
        Offsets::union(&self.by_cursor)
    }

    /// Whether any of the cursors has this offset.
    pub fn contains(&self, offset: Offset) -> bool {
        self.by_cursor.iter().any(|offsets| offsets.contains(offset))
    }

    /// The offset from which no message is finished.
    pub fn furthest(&self) -> Offset {
        self.by_cursor.iter().filter_map(Offsets::last_start).max().unwrap_or(0)
    }

    /// Checks what the other methods rely on, for offsets that were read from Kafka.
    pub fn is_sound(&self) -> bool {
        let is_sound = |offsets: &Offsets| offsets.edges().last() == Some(Offset::MAX);
        (1..=Priority::LIMIT).contains(&self.by_cursor.len()) && self.by_cursor.iter().all(is_sound)
    }

    pub fn range_count(&self) -> usize {
        self.by_cursor.iter().map(|offsets| offsets.ranges().len()).sum()
    }
}

/// The unfinished offsets with which a partition was opened.
///
/// There may be millions of ranges, too many to store with every move of a cursor. So the cursors
/// cover them roughly, and whoever uses a cursor leaves out what is not in here.
#[derive(Debug, PartialEq, Eq)]
pub struct RestoredOffsets {
    rules_hash: u64,
    by_cursor: Vec<Offsets>,
    all: Offsets,
}

impl RestoredOffsets {
    pub fn new(unfinished: &UnfinishedOffsets) -> Self {
        let UnfinishedOffsets { rules_hash, by_cursor, .. } = unfinished.clone();
        Self { rules_hash, by_cursor, all: unfinished.all() }
    }

    /// Leaves out of an ingestor's cursors what had finished before the partition was opened.
    pub fn narrow(&self, unstaged: &mut UnfinishedOffsets) {
        for (cursor, offsets) in unstaged.by_cursor.iter_mut().enumerate() {
            *offsets = offsets.intersection(self.of_cursor(unstaged.rules_hash, cursor));
        }
    }

    /// The offsets for one cursor. Under other rules, any of the records may belong to it.
    #[inline]
    pub fn of_cursor(&self, rules_hash: u64, cursor: usize) -> &Offsets {
        self.by_cursor.get(cursor).filter(|_| rules_hash == self.rules_hash).unwrap_or(&self.all)
    }
}
