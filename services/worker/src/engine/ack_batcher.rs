//! When a call to Redis is better made a little later.
//!
//! A call costs Redis and the prioritizer as much as several requests to a quick handler. So while
//! nothing waits for it, a busy worker gathers a few milliseconds' worth.

use std::time::Duration;

use tokio::time::Instant;

use super::local_queue::WorkerLoad;

const BATCH_WINDOW: Duration = Duration::from_millis(4);

pub(super) struct AckBatcher {
    slots: usize,
    last_call: Instant,
    last_report: Instant,
    /// Something that is not reported yet lets other messages run, or sets a time for a retry.
    awaited: bool,
    /// The program waits for Redis's answer to its outcomes.
    is_watched: bool,
}

impl AckBatcher {
    pub fn new(slots: usize, is_watched: bool) -> Self {
        let past = Instant::now();
        Self { slots, last_call: past, last_report: past, awaited: false, is_watched }
    }

    /// Until when no call is needed at all, because the slots have plenty to go on with.
    pub fn skip_calls_until(&self, load: &WorkerLoad, now: Instant) -> Option<Instant> {
        let work = load.pace?.mul_f64(load.messages as f64 / self.slots as f64);
        let has_plenty = work >= 2 * BATCH_WINDOW && load.chains >= self.slots;
        Some(self.last_call + BATCH_WINDOW)
            .filter(|end| has_plenty && self.may_wait(load) && now < *end)
    }

    /// When the outcomes that have gathered are due.
    pub fn report_at(&self, load: &WorkerLoad) -> Instant {
        let gathers = self.may_wait(load) && !self.awaited;
        self.last_report + if gathers { BATCH_WINDOW } else { Duration::ZERO }
    }

    /// Notes an outcome that others wait for.
    pub fn hurry(&mut self) {
        self.awaited = true;
    }

    pub fn called(&mut self, with_report: bool, now: Instant) {
        self.last_call = now;
        if with_report {
            (self.last_report, self.awaited) = (now, false);
        }
    }

    fn may_wait(&self, load: &WorkerLoad) -> bool {
        !load.closed && !self.is_watched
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
            pace: Some(Duration::from_millis(1)),
            batch: 1,
            last_start: Instant::now(),
            closed: false,
        }
    }

    #[test]
    fn it_rests_only_while_no_slot_would_run_dry() {
        let (mut batcher, now) = (AckBatcher::new(4, false), Instant::now());
        batcher.called(true, now);
        assert_eq!(batcher.skip_calls_until(&load(32), now), Some(now + BATCH_WINDOW));
        assert_eq!(batcher.skip_calls_until(&load(32), now + BATCH_WINDOW), None);
        assert_eq!(batcher.skip_calls_until(&load(31), now), None);
        assert_eq!(batcher.skip_calls_until(&WorkerLoad { chains: 3, ..load(99) }, now), None);
        assert_eq!(batcher.skip_calls_until(&WorkerLoad { closed: true, ..load(99) }, now), None);
    }

    #[test]
    fn an_outcome_that_others_wait_for_is_due_at_once() {
        let (mut batcher, now) = (AckBatcher::new(4, false), Instant::now());
        batcher.called(true, now);
        batcher.called(false, now + BATCH_WINDOW / 2);
        assert_eq!(batcher.report_at(&load(0)), now + BATCH_WINDOW);
        batcher.hurry();
        assert_eq!(batcher.report_at(&load(0)), now);

        let mut watched = AckBatcher::new(4, true);
        watched.called(true, now);
        assert_eq!(
            (watched.report_at(&load(0)), watched.skip_calls_until(&load(99), now)),
            (now, None)
        );
    }
}
