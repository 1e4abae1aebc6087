//! Smooths the replica counts for the autoscaler: a count rises at once, falls only after the
//! cooldown, and stays within the configured bounds.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::ReplicaNeed;
use crate::Timestamp;

/// The highest count that was needed within the last cooldown.
#[derive(Debug)]
pub(super) struct Cooldown {
    /// Counts in falling order, each with the last time at which it was needed.
    peaks: VecDeque<(u32, Timestamp)>,
    last: u32,
}

impl Cooldown {
    pub fn new(last: u32) -> Self {
        Self { peaks: VecDeque::new(), last }
    }

    /// The count that was last asked for.
    pub fn last(&self) -> u32 {
        self.last
    }

    /// Restarts the cooldown for the last count, raised to `at_least` if it is lower.
    pub fn restart(&mut self, at_least: u32, now: Timestamp) {
        self.last = self.last.max(at_least);
        self.record_peak(self.last, now);
    }

    /// The count to ask for, and why.
    pub fn apply(
        &mut self,
        ReplicaNeed { replicas, kept, reason }: ReplicaNeed,
        bounds: &RangeInclusive<u32>,
        cooldown: Duration,
        now: Timestamp,
    ) -> (u32, String) {
        let (min, max) = (*bounds.start(), *bounds.end());
        let needed = replicas.clamp(min, max);
        self.record_peak(needed, now);
        while self.peaks.front().is_some_and(|&(_, at)| now.since(at) > cooldown) {
            self.peaks.pop_front();
        }
        let (peak, at) = self.peaks[0];
        self.last = peak.max(kept.min(self.last)).clamp(min, max);
        let reason = if self.last > needed && kept >= self.last {
            format!("{reason}; it takes {} to drain them in time", self.last)
        } else if self.last > needed {
            let left = cooldown.saturating_sub(now.since(at)).as_secs_f64().ceil();
            format!("{reason}; {needed} would do, and the cooldown has {left} s to go")
        } else if replicas > max {
            format!("{reason}; that takes {replicas}, but max is {max}")
        } else if replicas < min {
            format!("{reason}; min is {min}")
        } else {
            reason
        };
        (self.last, reason)
    }

    fn record_peak(&mut self, count: u32, now: Timestamp) {
        while self.peaks.back().is_some_and(|&(peak, _)| peak <= count) {
            self.peaks.pop_back();
        }
        self.peaks.push_back((count, now));
    }
}
