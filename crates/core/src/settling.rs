//! Calls whose end is unknown: the worker has hung up or died, but a server may still carry them
//! out. Until such a call settles, the other messages of its key wait.

use std::time::Duration;

use crate::{MessageRef, Offset, Partition, Timestamp, Token};

/// A worker that has lost its claims learns of it within a second, and the processes of its handler
/// then have another second to end.
const CANCELLING: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnsettledCall {
    pub id: Token,
    /// The moment from which `settle` counts.
    pub since: Timestamp,
    /// `None` stands for all the calls that were open when Redis lost its state.
    pub of: Option<CalledMessage>,
}

/// The message of a call, in terms that stay valid after its batch is freed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CalledMessage {
    pub message: MessageRef,
    pub partition: Partition,
    pub offset: Offset,
    /// See [`crate::key_hash`].
    pub key: u64,
}

/// Says that an [`UnsettledCall`] is now known to have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SettledCall {
    pub id: Token,
    pub succeeded: bool,
}

/// How long a call whose end is unknown makes its key wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settling {
    pub settle: Duration,
    /// The handler is a server, which goes on when the worker hangs up or dies.
    pub outlives_worker: bool,
}

impl Settling {
    /// When the call is taken to have ended, if nobody says so before.
    pub fn deadline(self, call: &UnsettledCall) -> Timestamp {
        match call.of {
            None if !self.outlives_worker => call.since + self.settle.min(CANCELLING),
            _ => call.since + self.settle,
        }
    }
}
