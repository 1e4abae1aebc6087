//! How many messages of one priority are published for workers and not yet claimed, and how many
//! may be.
//!
//! The order of published messages is fixed, so the dispatcher publishes no more than the workers
//! are about to need. It publishes them in runs, which are lists of messages, into a lane, which is
//! a sorted set of one priority's runs in Redis. Runs sort by their position, a number that several
//! may share, and then by their first offset.
//!
//! Workers do not tell the prioritizer what they claim. But they claim from the front of a lane,
//! and each time that the prioritizer stores its decisions, which is called a step, Redis answers
//! with the lane's first run. Every run that sorts before that one has been claimed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Recall, RunOrder, Timestamp};

/// The window holds twice what the workers claim in this time. A worker claims 20 ms of work ahead,
/// so that lasts through a slow step, and lets the window grow while the workers speed up.
const PERIOD: Duration = Duration::from_millis(50);
/// Enough for the million messages a second that one prioritizer can handle.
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
    /// The most that an earlier period has claimed, halved for each period since.
    claimed_before: usize,
}

impl Window {
    pub fn unclaimed(&self) -> usize {
        self.unclaimed
    }

    /// How many messages may be unclaimed, given the least that the caller wants.
    pub fn size(&self, at_least: usize) -> usize {
        (2 * self.claimed_this_period.max(self.claimed_before)).max(at_least).min(MAX_MESSAGES)
    }

    /// Whether more than this many messages are unclaimed even without the longest run. One run too
    /// many is normal, since the last key's messages are published together even if not all fit.
    pub fn exceeds(&self, messages: usize) -> bool {
        let longest = || self.in_lane.values().copied().max().unwrap_or(0);
        self.unclaimed > messages && self.unclaimed - longest() > messages
    }

    /// The lowest and the highest position of the unclaimed runs.
    pub fn positions(&self) -> Option<(u64, u64)> {
        let ends = self.in_lane.keys().next().into_iter().chain(self.in_lane.keys().next_back());
        let runs = ends.chain(self.just_published.iter().map(|(run, _)| run));
        let positions = runs.map(|run| run.position);
        positions.clone().min().zip(positions.max())
    }

    pub fn holds(&self, run: &RunOrder) -> bool {
        self.in_lane.contains_key(run) || self.just_published.iter().any(|(other, _)| other == run)
    }

    pub fn publish(&mut self, run: RunOrder, messages: usize) {
        self.just_published.push((run, messages));
        self.unclaimed += messages;
    }

    /// Where to cut the lane so that at least this many messages stay. Runs that share a position
    /// can only be taken back together, so the cut is at the next higher position.
    pub fn position_after(&self, messages: usize) -> Option<u64> {
        let mut before = 0;
        let last_kept = self.in_lane.iter().find(|(_, count)| {
            before += **count;
            before >= messages
        })?;
        self.in_lane.keys().map(|run| run.position).find(|&at| at > last_kept.0.position)
    }

    /// Forgets runs without counting them as claimed.
    pub fn recall(&mut self, recall: Recall) {
        self.confirm_published();
        let is_meant = |run: &RunOrder, _: &mut usize| recall.covers(run.position);
        let recalled = self.in_lane.extract_if(.., is_meant).map(|(_, messages)| messages);
        self.unclaimed -= recalled.sum::<usize>();
    }

    /// Takes in the lane's first run as it was before the last step added its own. Returns the
    /// position of the last run that has been claimed since the step before, if any has.
    pub fn observe(&mut self, front: Option<RunOrder>) -> Option<u64> {
        let rest = front.map(|front| self.in_lane.split_off(&front)).unwrap_or_default();
        let claimed = std::mem::replace(&mut self.in_lane, rest);
        let messages: usize = claimed.values().sum();
        self.unclaimed -= messages;
        self.claimed_this_period += messages;
        self.confirm_published();
        claimed.last_key_value().map(|(run, _)| run.position)
    }

    pub fn advance_time(&mut self, now: Timestamp) {
        let elapsed = now.since(self.period_start);
        if elapsed >= PERIOD || now < self.period_start {
            let claimed = std::mem::take(&mut self.claimed_this_period);
            let missed = (elapsed.as_millis() / PERIOD.as_millis()).saturating_sub(1).min(31);
            self.claimed_before = claimed.max(self.claimed_before / 2) >> missed;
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

        assert_eq!(window.position_after(1), Some(3));
        window.recall(Recall::at(crate::Priority(0), 3));
        window.advance_time(Timestamp(0) + PERIOD);
        assert_eq!((window.unclaimed(), window.size(16)), (1, 400));
        window.advance_time(Timestamp(0) + 2 * PERIOD);
        assert_eq!(window.size(16), 200);
        window.advance_time(Timestamp(0) + 20 * PERIOD);
        assert_eq!(window.size(16), 16);
    }
}
