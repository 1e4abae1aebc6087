//! What the scheduler wants stored in Redis.

use std::ops::Range;

use crate::{
    BatchIndex, BatchState, CommandReply, PayloadId, Priority, Progress, Run, Summary, Timestamp,
    Token, TracePoint, UnsettledCall, Usage,
};

/// One atomic change to a queue's state, to be applied in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct Decisions {
    /// A batch is missing from Redis. Nothing else here holds, and the queue must restart from
    /// Kafka's commit.
    pub batch_lost: bool,
    pub copies: Vec<BatchCopy>,
    /// Payloads to delete, with their index and state.
    pub freed: Vec<PayloadId>,
    pub batch_states: Vec<(PayloadId, BatchState)>,
    pub recalls: Vec<Recall>,
    pub runs: Vec<Run>,
    /// Workers must claim nothing less urgent than this, because more urgent work is on its way.
    pub lowest_claimable: Option<Priority>,
    /// Workers claim the run with the lowest position in any lane, instead of lane by lane.
    pub interleaves_lanes: bool,
    /// The scheduler needs to hear how far the workers have claimed, which Redis answers to every
    /// step. So the step must be made even if it stores nothing.
    pub needs_lane_fronts: bool,
    pub usage: Vec<Usage>,
    pub progress: Vec<Progress>,
    /// Calls whose end has become unknown, or with `None` known.
    pub unsettled: Vec<(Token, Option<UnsettledCall>)>,
    /// By the id of the command.
    pub replies: Vec<(Token, CommandReply)>,
    /// Sampled messages that have finished and now await their commit.
    pub finished_traces: Vec<TracePoint>,
    pub summary: Summary,
    /// Not stored: the `wait` spans to emit.
    pub waits: Vec<WaitSpan>,
}

/// Moves unclaimed runs from a priority's lane back to the inbox: those at one position, or all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recall {
    pub priority: Priority,
    pub position: Option<u64>,
}

/// Makes a batch's next revision from these byte ranges of the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchCopy {
    pub from: PayloadId,
    pub ranges: Vec<Range<u32>>,
    pub index: BatchIndex,
}

/// How long a sampled message waited for an attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitSpan {
    pub began: TracePoint,
    pub until: Timestamp,
    pub attempt: u32,
    pub priority: Priority,
}

impl Decisions {
    /// Whether the step can be left out, provided that `summary` and `lowest_claimable` are what
    /// Redis has already.
    pub fn is_empty(&self) -> bool {
        !(self.batch_lost || self.needs_lane_fronts)
            && self.recalls.is_empty()
            && self.freed.is_empty()
            && self.batch_states.is_empty()
            && self.runs.is_empty()
            && self.progress.is_empty()
            && self.unsettled.is_empty()
            && self.replies.is_empty()
    }
}
