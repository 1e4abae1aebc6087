//! The workers that a prioritizer has seen, remembered across a loss of Redis's state.
//!
//! After such a loss nobody knows which handler calls were in progress, so ordered messages wait
//! for the `settle` time. But each worker reports its open calls when it next reaches Redis. Once
//! every known worker has done so, the wait can end early.

use std::time::Duration;

use foldhash::HashMap;

use crate::Timestamp;

/// When each worker was last heard from.
#[derive(Debug, Default)]
pub struct KnownWorkers {
    /// When the list of workers was first observed. It says nothing about earlier workers.
    complete_since: Option<Timestamp>,
    last_heard: HashMap<u32, Timestamp>,
}

impl KnownWorkers {
    /// Records the workers that Redis lists, and forgets those that have been silent for longer
    /// than `keep`. Call it only while the state in Redis agrees with Kafka.
    pub fn observe(&mut self, workers: &[(u32, Timestamp)], keep: Duration, now: Timestamp) {
        self.complete_since.get_or_insert(now);
        for &(worker, heard) in workers {
            let last = self.last_heard.entry(worker).or_insert(heard);
            *last = heard.max(*last);
        }
        self.last_heard.retain(|_, heard| now.since(*heard) <= keep);
    }

    /// Whether every worker from before `loss` has been heard from since.
    pub fn all_heard_since(&self, loss: Timestamp) -> bool {
        self.complete_since.is_some_and(|since| since < loss)
            && self.last_heard.values().all(|heard| *heard > loss)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEEP: Duration = Duration::from_millis(100);
    const LOSS: Timestamp = Timestamp(50);

    #[test]
    fn a_silent_worker_is_waited_for_until_it_is_heard_or_forgotten() {
        let mut known_workers = KnownWorkers::default();
        known_workers.observe(&[(1, Timestamp(10)), (2, Timestamp(10))], KEEP, Timestamp(20));
        known_workers.observe(&[(1, Timestamp(60))], KEEP, Timestamp(70));
        assert!(!known_workers.all_heard_since(LOSS));
        known_workers.observe(&[(1, Timestamp(110))], KEEP, Timestamp(111));
        assert!(known_workers.all_heard_since(LOSS));
    }

    #[test]
    fn workers_first_observed_after_the_loss_prove_nothing() {
        let mut known_workers = KnownWorkers::default();
        known_workers.observe(&[(1, Timestamp(60))], KEEP, Timestamp(70));
        assert!(!known_workers.all_heard_since(LOSS));
    }
}
