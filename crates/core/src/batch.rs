//! What is known about a batch: its index, which an edition never changes, and its marks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Offset, Partition, PayloadId, Priority, Timestamp, Token, TraceContext};

/// Everything about a batch but its payloads. It is all that the prioritizer reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub id: PayloadId,
    pub partition: Partition,
    /// The opening of the partition that the batch belongs to.
    pub opening: Token,
    /// The hash of the labelling that the batch was staged under, and that labelling's levels.
    pub labelling: u64,
    pub levels: Vec<String>,
    /// The level whose share of `max_staged` pays for the batch.
    pub account: String,
    pub staged_at: Timestamp,
    /// In the order of their offsets, which is that of their slots and their payloads.
    /// Stored apart, in a denser form.
    #[serde(skip)]
    pub entries: Vec<Entry>,
    /// Why each message that must not run is refused.
    pub invalid: BTreeMap<u16, String>,
    /// The `stage` span of each sampled message.
    pub traces: BTreeMap<u16, TraceContext>,
}

/// One message of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub offset: Offset,
    /// See [`crate::key_hash`]. Zero for a message that is exempt from its key's order.
    pub key: u64,
    /// Zero if the message is not delayed.
    pub due: Timestamp,
    /// The size of its payload.
    pub bytes: u32,
    pub slot: u16,
    /// A position in [`Index::levels`].
    pub priority: Priority,
}

impl Index {
    /// How the refusal starts of a record that was staged without its value, and so must never run.
    pub const TOO_LARGE: &str = "the record is too large ever to run";
    /// The most messages that a batch holds.
    pub const MAX_ENTRIES: usize = 1024;
    /// What Redis spends on a batch's keys and fields, and on a message's entry and ticket.
    pub const BATCH_OVERHEAD: u64 = 512;
    pub const ENTRY_OVERHEAD: u64 = 32;

    /// The slot for one more entry. A slot is left out where finished messages lie before it, since
    /// a partition's progress takes all offsets between neighbouring slots to be unfinished.
    pub fn next_slot(&self, follows_finished: bool) -> u16 {
        self.entries.last().map_or(0, |last| last.slot + 1 + u16::from(follows_finished))
    }

    pub fn payload_bytes(&self) -> u64 {
        self.entries.iter().map(|entry| u64::from(entry.bytes)).sum()
    }

    /// What the batch costs in Redis, bookkeeping included.
    pub fn stored_bytes(&self) -> u64 {
        let entries = (self.entries.len() + self.traces.len()) as u64;
        let refusals: usize = self.invalid.values().map(String::len).sum();
        Self::BATCH_OVERHEAD
            + entries * Self::ENTRY_OVERHEAD
            + refusals as u64
            + self.payload_bytes()
    }

    pub(crate) fn is_stub(&self, slot: u16) -> bool {
        self.invalid.get(&slot).is_some_and(|why| why.starts_with(Self::TOO_LARGE))
    }
}

/// What has become of a batch's messages. A batch that nothing has happened to has none stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    /// A bit for each entry of the current edition.
    pub finished: Vec<u8>,
    /// By slot, for the unfinished messages that have a history.
    pub notes: BTreeMap<u16, Note>,
    pub charge: Charge,
}

/// What a batch is counted as in the queue's usage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charge {
    pub parked: bool,
    pub bytes: u64,
}

impl Charge {
    /// What the ingestor counted when it staged the batch.
    pub fn fresh(index: &Index) -> Self {
        Self { parked: false, bytes: index.stored_bytes() }
    }
}

/// The history of an unfinished message.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    /// Attempts spent.
    pub attempts: u32,
    /// How many workers were lost while it may have been running.
    pub losses: u8,
    /// Replaces the due time of the index.
    pub due: Timestamp,
    /// How many messages of the queue were done when a call last ended as busy; `u64::MAX` if the
    /// calls since its last failure have all not reached the handler.
    pub busy_at: Option<u64>,
    pub failed_at: Timestamp,
    pub error: String,
    pub fate: Fate,
    /// Since it was given up, a worker has seen that it has no receipt.
    pub unreceipted: bool,
}

/// Whether a message will be tried again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    #[default]
    Open,
    /// It waits for an operator.
    Held(Reason),
    /// It is finished once Kafka has its dead letter.
    Dead(Reason),
}

/// Why a message was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Rejected,
    Exhausted,
    Crashed,
    Invalid,
    Unknown,
}

impl Reason {
    /// The value of a dead letter's `offramp-reason` header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Exhausted => "exhausted",
            Self::Crashed => "crashed",
            Self::Invalid => "invalid",
            Self::Unknown => "unknown",
        }
    }
}
