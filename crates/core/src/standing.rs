//! The offsets at which a partition may have unfinished messages.

use serde::{Deserialize, Serialize};

use crate::{Offset, Offsets, TopicId};

/// What is left of a partition, in the form that Kafka's commit can hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub generation: u32,
    pub topic_id: TopicId,
    /// The [`crate::Labelling::hash`] that gives `left` its meaning.
    pub labelling: u64,
    /// For each cursor, the offsets at which one of its records may be left. Each is endless.
    pub left: Vec<Offsets>,
    /// Under at-most-once, what is left below this offset may have been handed out. Else zero.
    pub ahead: Offset,
    /// Grows with each finished message, so that an older standing of one generation can be told.
    pub version: u64,
}

impl Standing {
    /// A partition of which everything from `start` on is left.
    pub fn at(start: Offset, generation: u32, topic_id: TopicId) -> Self {
        Self {
            generation,
            topic_id,
            labelling: 0,
            left: vec![Offsets::from_start(start)],
            ahead: 0,
            version: 0,
        }
    }

    /// The commit position: the lowest offset that is left.
    pub fn position(&self) -> Offset {
        self.left.iter().filter_map(Offsets::first).min().unwrap_or(0)
    }

    /// The offset that is committed. Only under at-most-once is it past the position.
    pub fn commit(&self) -> Offset {
        self.position().max(self.ahead)
    }

    /// What may have been handed out, and is not known to be finished.
    pub fn in_doubt(&self) -> Offsets {
        let mut left = Offsets::union(&self.left);
        left.remove_from(self.ahead);
        left
    }

    /// The offset from which nothing has been touched.
    pub fn furthest(&self) -> Offset {
        self.left.iter().filter_map(Offsets::last_start).max().unwrap_or(0)
    }
}
