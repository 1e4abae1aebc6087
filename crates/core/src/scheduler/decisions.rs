//! What the scheduler wants stored.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Charge, Index, Lane, Marks, Offset, Partition, PayloadId, Priority, Progress, Run, Timestamp,
    Token, TraceContext, UnsettledCall, Usage,
};

/// One atomic change to a queue's state, to be applied in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct Decisions {
    /// A batch is gone. Nothing else here holds: the queue must restart from Kafka's commit.
    pub lost: bool,
    pub copies: Vec<Copying>,
    /// Payloads to delete, with their index and marks.
    pub freed: Vec<PayloadId>,
    pub marks: Vec<(PayloadId, Marks)>,
    pub runs: Vec<Run>,
    pub recalls: Vec<Recall>,
    pub usage: Vec<Usage>,
    pub progress: Vec<Progress>,
    /// Calls whose end has become unknown, or with `None` known.
    pub unsettled: Vec<(Token, Option<UnsettledCall>)>,
    /// Sampled messages that finished and now await their commit.
    pub finished_traces: Vec<Traced>,
    pub summary: Summary,
    /// Not stored: the `wait` spans to emit.
    pub waits: Vec<Wait>,
}

/// Moves unclaimed runs from a lane to the inbox: those of one turn, or all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recall {
    pub lane: Lane,
    pub turn: Option<Timestamp>,
}

/// Makes a batch's next edition from these byte ranges of the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Copying {
    pub from: PayloadId,
    pub ranges: Vec<Range<u32>>,
    pub index: Index,
}

/// A moment in the life of a sampled message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traced {
    pub context: TraceContext,
    pub partition: Partition,
    pub offset: Offset,
    pub at: Timestamp,
}

/// How long a sampled message waited for an attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub began: Traced,
    pub until: Timestamp,
    pub attempt: u32,
    pub priority: Priority,
}

/// The queue in numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub totals: Totals,
    /// How many batches the prioritizer has taken in and not freed.
    pub batches: u64,
    /// Lanes below this priority are closed, because a topic mapped to it has unread records.
    pub gate: Option<Priority>,
    pub priorities: Vec<Counts>,
}

/// Counts since the queue's state in Redis was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub staged: u64,
    pub done: u64,
    pub dead: u64,
    /// Attempts that were spent without success.
    pub failed: u64,
    pub unknown_priorities: u64,
    /// How many messages handlers were given, and how long they took over them.
    pub handled: u64,
    pub busy: Duration,
}

/// The unfinished messages of one priority.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub name: String,
    /// Ready or running: only the workers know which.
    pub out: u64,
    pub blocked: u64,
    pub parked: u64,
    /// Waiting for their dead letter to be written.
    pub dying: u64,
}

impl Summary {
    pub fn unfinished(&self) -> u64 {
        self.priorities.iter().map(|of| of.out + of.blocked + of.parked + of.dying).sum()
    }
}

impl Decisions {
    /// Whether storing these would change nothing but, perhaps, the summary.
    pub fn is_empty(&self) -> bool {
        !self.lost
            && self.recalls.is_empty()
            && self.freed.is_empty()
            && self.marks.is_empty()
            && self.runs.is_empty()
            && self.progress.is_empty()
            && self.unsettled.is_empty()
    }

    pub(super) fn recall(&mut self, recall: Recall) {
        if !self.recalls.contains(&recall) {
            self.recalls.push(recall);
        }
    }

    pub(super) fn recharge(&mut self, index: &Index, old: Charge, new: Charge) {
        let changes = [(old.parked, -(old.bytes as i64)), (new.parked, new.bytes as i64)];
        for (parked, bytes) in changes.into_iter().filter(|&(_, bytes)| bytes != 0 && old != new) {
            let (partition, level) = (index.partition.clone(), index.account.clone());
            self.usage.push(Usage { partition, level, parked, bytes });
        }
    }
}
