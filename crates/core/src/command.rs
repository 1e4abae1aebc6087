//! The commands that an operator can send to the prioritizer about a message, and its replies.

use crate::{Offset, Partition, Token};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// The reply is stored under this id.
    pub id: Token,
    pub selector: Selector,
    pub action: Action,
}

/// Which messages a command is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    Message { partition: Partition, offset: Offset },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Ends a message's delay, backoff or hold.
    Retry,
    DeadLetter,
}

pub type CommandReply = Result<(), Refusal>;

/// Why a command was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The message is finished, or has not been read from Kafka yet.
    NotStaged,
    /// An earlier message of its key must finish first.
    BehindItsKey,
    /// Its dead letter may have been written already.
    GivenUp,
    /// Its value was left in Kafka, so there is nothing to run.
    TooLarge,
    Paused,
}
