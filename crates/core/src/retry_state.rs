//! The attempts and the last error of a message that has failed, and what happens to it next. The
//! prioritizer stores this with the state of the message's batch.
//!
//! A receipt is the row that an exactly-once handler commits together with a message's effect.

use crate::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RetryState {
    /// How many of its attempts are spent.
    pub attempts: u32,
    /// How many workers were lost while it may have been running.
    pub losses: u8,
    /// It must not run before this. It replaces the due time in the batch's index.
    pub due: Timestamp,
    /// Since when, in milliseconds, the handler has answered "busy" to this message. It is
    /// `u64::MAX` if no call since the message's last failure has reached the handler.
    pub busy_at: Option<u64>,
    pub failed_at: Timestamp,
    pub error: String,
    pub disposition: Disposition,
    /// Under exactly-once: a worker has checked, after the message was given up, that the database
    /// has no receipt for it. A receipt would prove that the message did take effect.
    pub lacks_receipt: bool,
}

impl RetryState {
    /// A message that may have been running when two workers died is suspected of crashing them.
    /// It runs with no other from then on, so that the next crash shows whether it is to blame.
    pub fn runs_alone(&self) -> bool {
        self.losses >= 2
    }
}

/// What happens to a message next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Disposition {
    #[default]
    Run,
    /// It waits for an operator.
    Hold(Reason),
    /// It is finished once Kafka has its dead letter.
    DeadLetter(Reason),
}

/// Why a message was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Rejected,
    Exhausted,
    Crashed,
    Invalid,
    /// Under at-most-once, it may or may not have run.
    Unknown,
}

impl Reason {
    pub const ALL: [Self; 5] =
        [Self::Rejected, Self::Exhausted, Self::Crashed, Self::Invalid, Self::Unknown];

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
