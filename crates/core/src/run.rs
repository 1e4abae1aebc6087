//! Runs: lists of chains that are ready to be claimed.

use serde::{Deserialize, Serialize};

use crate::{MessageRef, Offset, Partition, PayloadId, Priority, Reason, Timestamp, TopicId};

/// Where a run waits to be claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Lane {
    Work(Priority),
    /// Claimed by the committer.
    Dead,
}

/// Ready chains of one partition. A claim is a run too: the same header with some of the tickets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub header: RunHeader,
    pub tickets: Vec<Ticket>,
}

/// What the tickets of a run have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunHeader {
    pub lane: Lane,
    /// A lane's runs are claimed in the order of their turn, then of their first offset.
    pub turn: Timestamp,
    pub first_offset: Offset,
    /// Since when the first ticket could have run.
    pub ready_at: Timestamp,
    pub partition: Partition,
    pub topic_id: TopicId,
    pub generation: u32,
    /// The names that the tickets' priorities stand for.
    pub levels: Vec<String>,
    /// Some of its messages are ordered. Nobody else may run their keys,
    /// so a worker that cannot renew its lease must stop.
    pub ordered: bool,
    /// The run's one message may be what killed two workers, and runs with no other.
    pub alone: bool,
    pub payloads: Vec<PayloadId>,
    /// In the dead lane, one for each ticket.
    pub letters: Vec<Letter>,
}

/// One message of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// A position in [`RunHeader::payloads`], and the message's byte range there.
    pub payload: u16,
    pub start: u32,
    pub bytes: u32,
    pub slot: u16,
    /// Counts from 1, and stops counting at [`Ticket::MAX_ATTEMPT`].
    pub attempt: u32,
    pub priority: Priority,
    /// It belongs to the chain of the ticket before it.
    pub follows: bool,
}

impl Ticket {
    pub const MAX_ATTEMPT: u32 = (1 << 24) - 1;
    /// The attempt of a message that is given up under exactly-once. Its worker does not run it, but
    /// answers "done" if it has a receipt and "reject" if it has none.
    pub const GIVEN_UP: u32 = 0;
}

/// What a dead letter says about its message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Letter {
    pub message: MessageRef,
    pub reason: Reason,
    pub attempts: u32,
    pub failed_at: Timestamp,
    pub error: String,
}

impl Run {
    pub fn payload(&self, ticket: &Ticket) -> PayloadId {
        self.header.payloads[usize::from(ticket.payload)]
    }

    pub fn message(&self, ticket: &Ticket) -> MessageRef {
        MessageRef { batch: self.payload(ticket).batch, slot: ticket.slot }
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.tickets.iter().map(|ticket| self.message(ticket))
    }
}
