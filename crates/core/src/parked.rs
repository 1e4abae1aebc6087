//! Parked messages that must outlive their topic's retention.
//!
//! A message may wait for longer than Kafka keeps its record, and Redis then has the only copy. So
//! the committer asks the prioritizer for the messages whose records are getting old, and copies
//! them to the queue's parked topic. An ingestor stages the copies in place of missing records.

use std::ops::Range;

use crate::{Invalid, Offset, Offsets, Partition, PayloadId, Timestamp, Token};

/// Asks for the messages at `offsets` that are not about to finish.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParkedQuery {
    /// The reply is stored under this id.
    pub id: Token,
    pub partition: Partition,
    /// The reply is empty if the partition is in another generation.
    pub generation: u32,
    pub offsets: Offsets,
    /// Kafka has no record below this, so every message there is listed.
    pub log_start: Offset,
}

/// Where a payload is: the value in Redis, the first byte and the size.
type PayloadPlace = (PayloadId, u32, u32);

/// The reply to a [`ParkedQuery`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ParkedPage {
    /// Each with the place of its payload, unless it is set aside.
    pub messages: Vec<(ParkedMessage, Option<PayloadPlace>)>,
    /// Where to ask again, if the page is full.
    pub next: Option<Offset>,
}

/// What the ingestor worked out for a message when it first read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParkedMessage {
    pub offset: Offset,
    /// The offsets from here up to `offset` count as unfinished only because this message is. They
    /// hold transaction markers, or records that were aborted or compacted.
    pub covers_from: Offset,
    /// See [`crate::IndexEntry`].
    pub key: u64,
    pub due: Timestamp,
    /// The name of its priority.
    pub level: String,
    pub invalid: Option<Invalid>,
}

impl ParkedMessage {
    /// The unfinished offsets that a copy of this message accounts for.
    pub fn covered(&self) -> Range<Offset> {
        self.covers_from..self.offset + 1
    }
}
