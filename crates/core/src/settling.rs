//! Handler calls whose outcome is unknown, because the worker timed out or died while a server may
//! still be carrying them out.
//!
//! The other messages of the same key wait until such a call *settles*: it is either known to have
//! ended, or the `settle` time has passed. Otherwise they could overtake it.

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
    /// The handler is a server, which may continue a call after the worker disconnects or dies.
    pub outlives_worker: bool,
}

impl Settling {
    /// When the call is assumed to have ended, unless a [`SettledCall`] arrives earlier.
    pub fn deadline(self, call: &UnsettledCall) -> Timestamp {
        match call.of {
            None if !self.outlives_worker => call.since + self.settle.min(CANCELLING),
            _ => call.since + self.settle,
        }
    }
}
