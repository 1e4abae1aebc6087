//! The states of a staged message, each defined by what the message waits for.
//!
//! A run is a list of messages that is published for workers to claim. A chain is the staged
//! messages of one key, which must run in order. A receipt is the row that an exactly-once handler
//! commits together with a message's effect.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MessageState {
    /// Waits for the dispatcher to publish it.
    Ready,
    /// Waits for a worker to claim it, or for that worker's outcome.
    Published,
    /// Was published in one chain with earlier messages of its key, and waits for those.
    Following,
    /// Waits for an earlier message of its key, and is not published.
    Blocked,
    /// Waits for the committer to write its dead letter.
    DeadLettering,
    /// Was given up under exactly-once, and waits for a worker to look for its receipt.
    CheckingReceipt,
    /// Under at-most-once, waits until Kafka has recorded that it may run.
    AwaitingCommit,
    /// Waits for the end of a delay or of a backoff.
    AwaitingTime,
    /// Waits for its partition to be resumed.
    Paused,
    /// Waits for an operator to retry it or give it up.
    Held,
    /// Waits for an earlier message of its key that is itself parked.
    BehindParked,
    /// It has left its batch: it is done, or it is set aside.
    Finished,
}

impl MessageState {
    pub const COUNT: usize = Self::Finished as usize + 1;

    /// Whether more workers would not shorten its wait. Such messages count against `max_parked`.
    pub fn is_parked(self) -> bool {
        matches!(self, Self::AwaitingTime | Self::Paused | Self::Held | Self::BehindParked)
    }

    /// Whether it has a worker, or needs nothing but one.
    pub fn is_runnable(self) -> bool {
        matches!(self, Self::Ready | Self::Published | Self::CheckingReceipt | Self::AwaitingCommit)
    }

    /// Whether a run names it. The scheduler must then wait for the event that brings it back
    /// before it may do anything else with the message.
    pub fn is_in_run(self) -> bool {
        matches!(
            self,
            Self::Published | Self::Following | Self::DeadLettering | Self::CheckingReceipt
        )
    }

    /// Whether it could run as soon as the earlier messages of its key have finished.
    pub fn waits_only_for_key(self) -> bool {
        matches!(self, Self::Ready | Self::Blocked | Self::BehindParked)
    }
}
