//! Decides how long the claim loop may delay its next call to Redis, so that one call reports many
//! outcomes.
//!
//! A call costs Redis and the prioritizer as much as several requests to a quick handler. So a busy
//! worker collects outcomes for a few milliseconds, as long as nothing is waiting for them.

use std::time::Duration;

use tokio::time::Instant;

use super::local_queue::WorkerLoad;

const BATCH_WINDOW: Duration = Duration::from_millis(4);

pub(super) struct AckBatcher {
    slots: usize,
    last_call: Instant,
    last_report: Instant,
    /// Whether an unreported outcome lets other messages run or schedules a retry.
    is_urgent: bool,
    /// Whether the user's program waits for Redis to confirm its outcomes, which rules out delays.
    confirms_acks: bool,
}

impl AckBatcher {
    pub fn new(slots: usize, confirms_acks: bool) -> Self {
        let now = Instant::now();
        Self { slots, last_call: now, last_report: now, is_urgent: false, confirms_acks }
    }

    /// The time until which Redis need not be called at all, because enough messages are queued
    /// locally to keep every slot busy.
    pub fn skip_calls_until(&self, load: &WorkerLoad, now: Instant) -> Option<Instant> {
        let work = load.time_per_message?.mul_f64(load.messages as f64 / self.slots as f64);
        let has_plenty = work >= 2 * BATCH_WINDOW && load.chains >= self.slots;
        Some(self.last_call + BATCH_WINDOW)
            .filter(|end| has_plenty && self.may_wait(load) && now < *end)
    }

    /// When the outcomes collected so far must be reported.
    pub fn report_at(&self, load: &WorkerLoad) -> Instant {
        let may_delay = self.may_wait(load) && !self.is_urgent;
        self.last_report + if may_delay { BATCH_WINDOW } else { Duration::ZERO }
    }

    /// Makes the next report due at once, because other messages depend on an outcome in it.
    pub fn mark_urgent(&mut self) {
        self.is_urgent = true;
    }

    pub fn record_call(&mut self, with_report: bool, now: Instant) {
        self.last_call = now;
        if with_report {
            (self.last_report, self.is_urgent) = (now, false);
        }
    }

    fn may_wait(&self, load: &WorkerLoad) -> bool {
        !load.closed && !self.confirms_acks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(messages: usize) -> WorkerLoad {
        WorkerLoad {
            busy_slots: 4,
            unavailable_slots: 0,
            chains: messages,
            messages,
            bytes: 0,
            time_per_message: Some(Duration::from_millis(1)),
            call_size: 1,
            last_start: Instant::now(),
            next_start: None,
            closed: false,
        }
    }

    #[test]
    fn calls_are_skipped_only_while_every_slot_has_work() {
        let (mut batcher, now) = (AckBatcher::new(4, false), Instant::now());
        batcher.record_call(true, now);
        assert_eq!(batcher.skip_calls_until(&load(32), now), Some(now + BATCH_WINDOW));
        assert_eq!(batcher.skip_calls_until(&load(32), now + BATCH_WINDOW), None);
        assert_eq!(batcher.skip_calls_until(&load(31), now), None);
        assert_eq!(batcher.skip_calls_until(&WorkerLoad { chains: 3, ..load(99) }, now), None);
        assert_eq!(batcher.skip_calls_until(&WorkerLoad { closed: true, ..load(99) }, now), None);
    }

    #[test]
    fn an_outcome_that_others_wait_for_is_due_at_once() {
        let (mut batcher, now) = (AckBatcher::new(4, false), Instant::now());
        batcher.record_call(true, now);
        batcher.record_call(false, now + BATCH_WINDOW / 2);
        assert_eq!(batcher.report_at(&load(0)), now + BATCH_WINDOW);
        batcher.mark_urgent();
        assert_eq!(batcher.report_at(&load(0)), now);

        let mut confirming = AckBatcher::new(4, true);
        confirming.record_call(true, now);
        assert_eq!(
            (confirming.report_at(&load(0)), confirming.skip_calls_until(&load(99), now)),
            (now, None)
        );
    }
}
