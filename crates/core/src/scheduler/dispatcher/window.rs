//! How much of one priority is published and not yet claimed, and how much may be.
//!
//! Workers do not tell the prioritizer what they claim. But they claim from the front of a lane,
//! and Redis names the first run of each lane in its answer to every step. Every run that was
//! published before that one has been claimed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{RunOrder, Timestamp};

/// The window holds twice what the workers claim in this time.
const PERIOD: Duration = Duration::from_millis(50);
const MAX_MESSAGES: usize = 65_536;

#[derive(Debug, Default)]
pub(super) struct Window {
    /// How many messages the runs hold that may still be in the lane.
    in_lane: BTreeMap<RunOrder, usize>,
    /// Runs that the next answer of Redis will not cover yet, since the same step adds them.
    just_published: Vec<(RunOrder, usize)>,
    /// The sum over both. It errs on the high side, since a run that is partly claimed counts whole.
    unclaimed: usize,
    period_start: Timestamp,
    claimed_this_period: usize,
    claimed_last_period: usize,
}

impl Window {
    pub fn unclaimed(&self) -> usize {
        self.unclaimed
    }

    /// How many messages may be unclaimed, given the least that the caller wants.
    pub fn size(&self, at_least: usize) -> usize {
        (2 * self.claimed_this_period.max(self.claimed_last_period)).clamp(at_least, MAX_MESSAGES)
    }

    /// The lowest and the highest position of the unclaimed runs.
    pub fn positions(&self) -> Option<(u64, u64)> {
        let ends = self.in_lane.keys().next().into_iter().chain(self.in_lane.keys().next_back());
        let runs = ends.chain(self.just_published.iter().map(|(run, _)| run));
        let positions = runs.map(|run| run.position);
        positions.clone().min().zip(positions.max())
    }

    pub fn publish(&mut self, run: RunOrder, messages: usize) {
        self.just_published.push((run, messages));
        self.unclaimed += messages;
    }

    /// Forgets the runs at one position, or all runs, without counting them as claimed.
    pub fn recall(&mut self, position: Option<u64>) {
        self.confirm_published();
        let is_meant = |run: &RunOrder, _: &mut usize| position.is_none_or(|at| at == run.position);
        let recalled = self.in_lane.extract_if(.., is_meant).map(|(_, messages)| messages);
        self.unclaimed -= recalled.sum::<usize>();
    }

    /// Takes in the lane's first run as it was before the last step added its own.
    pub fn observe(&mut self, front: Option<RunOrder>) {
        let rest = front.map(|front| self.in_lane.split_off(&front)).unwrap_or_default();
        let claimed: usize = std::mem::replace(&mut self.in_lane, rest).values().sum();
        self.unclaimed -= claimed;
        self.claimed_this_period += claimed;
        self.confirm_published();
    }

    pub fn advance_time(&mut self, now: Timestamp) {
        let elapsed = now.since(self.period_start);
        if elapsed >= PERIOD || now < self.period_start {
            let claimed = std::mem::take(&mut self.claimed_this_period);
            self.claimed_last_period = if elapsed < 2 * PERIOD { claimed } else { 0 };
            self.period_start = now;
        }
    }

    fn confirm_published(&mut self) {
        for (run, messages) in self.just_published.drain(..) {
            *self.in_lane.entry(run).or_default() += messages;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(position: u64) -> RunOrder {
        RunOrder { position, first_offset: 0 }
    }

    #[test]
    fn the_size_follows_what_is_claimed_and_falls_back() {
        let mut window = Window::default();
        (1..=3).for_each(|position| window.publish(run(position), 100));
        window.observe(None);
        assert_eq!((window.unclaimed(), window.size(16)), (300, 16));

        // A retry that is put in front does not hide the claims behind it.
        window.publish(run(0), 1);
        window.observe(Some(run(3)));
        assert_eq!((window.unclaimed(), window.size(16)), (101, 400));

        window.recall(Some(3));
        window.advance_time(Timestamp(0) + PERIOD);
        assert_eq!((window.unclaimed(), window.size(16)), (1, 400));
        window.advance_time(Timestamp(0) + 2 * PERIOD);
        assert_eq!(window.size(16), 16);
    }
}
