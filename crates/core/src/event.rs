//! What the prioritizer is told, through its inbox.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{BatchId, Index, MessageRef, Offset, Partition, Run, Standing, Timestamp, Token};

/// An entry of the inbox.
///
/// An unfinished message is in exactly one place: with the prioritizer, in a lane, in a claim, or
/// named by one of these. Redis moves it from one to the next in a single step.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A partition's cursors moved past these batches, or it was opened.
    Staged(Staged, Vec<Index>),
    Reported(Report),
    /// What a silent worker had claimed and not reported.
    Revoked(Run),
    /// A run that the prioritizer took back from its lane.
    Recalled(Run),
    /// Under at-most-once: Kafka has confirmed this commit.
    Committed {
        partition: Partition,
        generation: u32,
        offset: Offset,
    },
    /// Under at-most-once: a worker with a free slot has found the lanes empty.
    Hungry,
    Command {
        partition: Partition,
        offset: Offset,
        action: Action,
    },
    /// A call has been given up on, and may still take effect.
    Unsettled(UnsettledCall),
    /// Such a call is known to have ended; with `done`, in success.
    Settled {
        id: Token,
        done: bool,
    },
}

/// A call whose end is unknown. Until it settles, the other messages of its key wait.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnsettledCall {
    pub id: Token,
    /// The moment from which `settle` counts.
    pub since: Timestamp,
    /// `None` stands for all the calls that were open when Redis lost its state.
    pub of: Option<CalledMessage>,
}

/// The message of a call, in terms that outlast its batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CalledMessage {
    pub message: MessageRef,
    pub partition: Partition,
    pub offset: Offset,
    /// See [`crate::key_hash`].
    pub key: u64,
}

/// Where a partition's ingestor stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    pub partition: Partition,
    pub opening: Token,
    /// What is not staged yet.
    pub standing: Standing,
    /// More records of the topic's own priority are on their way.
    pub more_coming: bool,
    /// How many of the newly staged records asked for a priority that does not exist.
    pub unknown_priorities: u64,
}

/// What an operator wants for one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Retry,
    DeadLetter,
}

/// How a claimed message ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Retry {
        after: Option<Duration>,
        error: String,
    },
    Busy {
        after: Option<Duration>,
        error: String,
    },
    Reject {
        error: String,
    },
    /// It was not started.
    Returned,
    /// Its call was ended through no fault of its own.
    Cancelled,
    /// This edition of its batch is not in Redis.
    Missing {
        edition: u8,
    },
    /// It never reached the handler, so it waits as a busy one does, but can spend no attempt.
    Unreached {
        error: String,
    },
}

impl Outcome {
    /// What the handler said, if it failed.
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Retry { error, .. }
            | Self::Busy { error, .. }
            | Self::Reject { error }
            | Self::Unreached { error } => Some(error),
            Self::Done | Self::Returned | Self::Cancelled | Self::Missing { .. } => None,
        }
    }
}

/// Outcomes of claimed messages.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    batches: Vec<BatchId>,
    /// A position in `batches` and a slot. Nearly every outcome is one of these.
    done: Vec<(u32, u16)>,
    others: Vec<(MessageRef, Outcome)>,
    /// The claims were of the dead lane, so "done" means that the dead letter is written.
    pub letters: bool,
    /// When each sampled message's call began.
    pub starts: Vec<(MessageRef, Timestamp)>,
    /// How many messages were handled, and for how long they kept the handler busy.
    pub handled: u64,
    pub busy: Duration,
}

impl Report {
    pub fn push(&mut self, message: MessageRef, outcome: Outcome) {
        if outcome != Outcome::Done {
            return self.others.push((message, outcome));
        }
        let mut recent = self.batches.iter().enumerate().rev().take(64);
        let known = recent.find_map(|(index, batch)| (*batch == message.batch).then_some(index));
        let index = known.unwrap_or_else(|| {
            self.batches.push(message.batch);
            self.batches.len() - 1
        });
        self.done.push((index as u32, message.slot));
    }

    pub fn is_empty(&self) -> bool {
        self.done.is_empty() && self.others.is_empty()
    }

    /// The messages that are done, in the order in which they finished.
    pub fn done(&self) -> impl Iterator<Item = MessageRef> {
        self.done.iter().filter_map(|&(batch, slot)| {
            Some(MessageRef { batch: *self.batches.get(batch as usize)?, slot })
        })
    }

    pub fn others(&self) -> &[(MessageRef, Outcome)] {
        &self.others
    }
}

impl Event {
    /// The messages that this event brings back to the prioritizer.
    pub fn messages(&self) -> Vec<MessageRef> {
        match self {
            Self::Reported(report) => {
                report.done().chain(report.others.iter().map(|(message, _)| *message)).collect()
            }
            Self::Revoked(run) | Self::Recalled(run) => run.messages().collect(),
            Self::Staged(..)
            | Self::Committed { .. }
            | Self::Hungry
            | Self::Command { .. }
            | Self::Unsettled(_)
            | Self::Settled { .. } => Vec::new(),
        }
    }
}
