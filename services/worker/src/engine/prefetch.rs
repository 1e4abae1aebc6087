//! How much to claim, and when.

use std::time::Duration;

use offramp_store::{ClaimMode, ClaimRequest, ClaimResult, LaneBacklog};
use tokio::time::Instant;

use super::local_queue::WorkerLoad;

/// Beyond its free slots, a worker claims what it will start within this time.
const AHEAD: Duration = Duration::from_millis(20);
const MAX_AHEAD_MESSAGES: usize = 16_384;
/// What may wait for a slot, in all the queues of one process.
const PROCESS_BYTES: usize = 64 << 20;
/// How often a worker that is too busy for a suspect asks whether it is still in the way.
const SUSPECT_PAUSE: Duration = Duration::from_millis(50);
/// A rate limit gives out starts 20 ms ahead; asking halfway leaves time for the call.
const LIMIT_LEAD: Duration = Duration::from_millis(10);
/// However far off the next start is, the worker asks again after this: the limit may have changed.
const LIMIT_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Prefetch {
    slots: usize,
    lease: Duration,
    /// The most that one call claims, and that waits for a slot.
    max_bytes: usize,
    /// What the lanes held at the last call.
    left: LaneBacklog,
    not_before: Instant,
    /// A message is running alone. If it takes longer than this, it is slow rather than deadly.
    alone_until: Option<Instant>,
    /// It has claimed only suspects since it was last quiet, and the last of them has ended.
    between_suspects: bool,
}

impl Prefetch {
    pub fn new(slots: usize, lease: Duration, queues: usize) -> Self {
        Self {
            slots,
            lease,
            max_bytes: (PROCESS_BYTES / queues.max(1)).clamp(1 << 20, 8 << 20),
            left: LaneBacklog::More,
            not_before: Instant::now(),
            alone_until: None,
            between_suspects: false,
        }
    }

    /// `None` if the worker has enough.
    pub fn want(&mut self, load: &WorkerLoad, now: Instant) -> Option<ClaimRequest> {
        let is_idle = load.busy_slots == 0 && load.chains == 0;
        self.alone_until.take_if(|until| is_idle || *until <= now);
        if load.closed || self.alone_until.is_some() {
            return None;
        }
        let slots = self.slots - load.unavailable_slots;
        let free = (slots - load.busy_slots) * load.batch;
        let ahead = load
            .pace
            .map_or(0, |pace| slots.max(1) as u128 * AHEAD.as_nanos() / pace.as_nanos().max(1));
        let ahead = ahead.min(MAX_AHEAD_MESSAGES as u128) as usize;
        // Calls that have outlasted a lease are no danger to a suspect, nor it to be waited for.
        let is_quiet = is_idle
            || (load.chains == 0 && (self.between_suspects || load.last_start + self.lease <= now));
        let want = ClaimRequest {
            mode: if is_quiet { ClaimMode::Alone } else { ClaimMode::Work },
            chains: free.saturating_sub(load.chains),
            messages: (free + ahead).saturating_sub(load.messages),
            bytes: self.max_bytes.saturating_sub(load.bytes),
        };
        (want.bytes > 0 && want.chains + want.messages > 0).then_some(want)
    }

    /// When asking for this is worth a call of its own; `None` until Redis wakes the worker.
    pub fn worth_asking(&self, want: &ClaimRequest) -> Option<Instant> {
        match self.left {
            LaneBacklog::Nothing => None,
            LaneBacklog::Suspect if want.mode == ClaimMode::Alone => {
                Some(self.not_before - SUSPECT_PAUSE)
            }
            _ => Some(self.not_before),
        }
    }

    /// Whether the next message must run alone, as of the last call.
    pub fn suspect_waits(&self) -> bool {
        self.left == LaneBacklog::Suspect
    }

    /// When a running suspect stops holding the worker back.
    pub fn alone_until(&self) -> Option<Instant> {
        self.alone_until
    }

    /// Notes that a message that ran alone has its outcome.
    pub fn suspect_ended(&mut self) {
        self.between_suspects = self.alone_until.take().is_some();
    }

    pub fn observe(&mut self, asked: &ClaimRequest, answer: &ClaimResult, now: Instant) {
        self.left = answer.left;
        self.not_before = match (answer.left, answer.pace) {
            (LaneBacklog::Limited, Some((wait, _))) => {
                now + wait.saturating_sub(LIMIT_LEAD).min(LIMIT_PAUSE)
            }
            (LaneBacklog::Suspect, _) => now + SUSPECT_PAUSE,
            // Under a rate limit only free slots are served, so the next end of a call will tell.
            (LaneBacklog::More, Some(_)) if asked.chains == 0 => now + AHEAD,
            _ => now,
        };
        self.between_suspects &= answer.claims.is_empty();
        if answer.claims.iter().any(|claim| claim.run.header.alone) {
            self.alone_until = Some(now + self.lease);
        }
    }
}
