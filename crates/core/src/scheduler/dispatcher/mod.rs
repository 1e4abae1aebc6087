//! Decides which ready messages run next.
//!
//! Each priority has a lane in Redis, from which workers claim. The dispatcher publishes only a
//! window of each priority there: enough that no worker waits for the prioritizer, and little
//! enough that the rest can still be put in another order.

mod ready;
mod runs;
mod unread;
mod weights;
mod window;

use std::time::Duration;

use self::ready::{ReadySet, age_rank};
use self::runs::{ChosenMessage, MAX_RUN_MESSAGES, RunPacker};
use self::unread::UnreadTopics;
use self::weights::Weights;
use self::window::Window;
use super::key_order::KeyOrder;
use super::message_state::MessageState;
use super::message_table::{MessageHandle, MessageTable};
use super::partitions::PartitionHandle;
use super::unsettled::UnsettledCalls;
use crate::{
    Breaker, Decisions, Lane, LaneFronts, Priority, PriorityRules, Recall, Report, Run,
    SchedulerSettings, Timestamp,
};

/// Under weights, priorities take turns run by run. So a window is cut into this many runs, and
/// for a slow handler it shrinks until each run is one message.
const WEIGHTED_RUNS: usize = 16;
/// Every claim from a run of dead letters carries the errors of the whole run.
const MAX_RUN_LETTERS: usize = 64;
/// How often Redis is asked how far the workers have claimed, while messages wait for room in a
/// window and nothing else causes a step.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The other parts of the scheduler that publishing a message involves.
pub(super) struct DispatchContext<'a> {
    pub table: &'a mut MessageTable,
    pub keys: &'a mut KeyOrder,
    pub unsettled: &'a UnsettledCalls,
    pub rules: &'a PriorityRules,
    pub random: &'a mut fastrand::Rng,
}

#[derive(Debug, Default)]
struct PriorityQueue {
    ready: ReadySet,
    window: Window,
    /// Whether it had anything unpublished or unclaimed after the last decisions.
    had_work: bool,
}

#[derive(Debug, Default)]
pub(super) struct Dispatcher {
    queues: [PriorityQueue; Priority::LIMIT],
    /// `None` under strict priority.
    weights: Option<Weights>,
    /// Messages that were given up, on their way to a receipt check or a dead letter. They use no
    /// handler time, so they need no place in a window.
    given_up: Vec<MessageHandle>,
    recalls: Vec<Recall>,
    unread: UnreadTopics,
    lease: Duration,
    min_window: usize,
    /// When Redis last named the fronts of the lanes.
    observed_at: Timestamp,
    /// How many calls have failed since the last one that succeeded, and whether any has since the
    /// last decisions.
    failures_in_a_row: u32,
    has_new_failure: bool,
}

impl Dispatcher {
    pub fn new(settings: &SchedulerSettings) -> Self {
        let weights = settings.weights.as_deref().map(Weights::new);
        let min_window = if weights.is_some() { WEIGHTED_RUNS } else { settings.min_window };
        Self { weights, min_window, lease: settings.lease, ..Self::default() }
    }

    /// Forgets all ready messages and takes back all runs, so that the caller can offer the
    /// messages again under new settings or pauses.
    pub fn reset(&mut self, settings: &SchedulerSettings) {
        let given_up = std::mem::take(&mut self.given_up);
        *self = Self { given_up, ..Self::new(settings) };
        self.recall_all();
    }

    /// Takes a message that is in the state `Ready`.
    #[inline]
    pub fn offer(&mut self, table: &MessageTable, message: MessageHandle, priority: Priority) {
        self.queues[priority.index()].ready.insert(table, message);
    }

    /// Takes a message that is in the state `DeadLettering` or `CheckingReceipt`.
    pub fn offer_given_up(&mut self, message: MessageHandle) {
        self.given_up.push(message);
    }

    /// Has Redis send unclaimed runs back through the inbox.
    pub fn recall(&mut self, recall: Recall) {
        if self.recalls.contains(&recall) {
            return;
        }
        let window = &mut self.queues[recall.priority.index()].window;
        if let (Some(weights), None, Some((first, _))) =
            (&mut self.weights, recall.position, window.positions())
        {
            weights.rewind(recall.priority, first);
        }
        window.recall(recall.position);
        self.recalls.push(recall);
    }

    pub fn recall_all(&mut self) {
        all_priorities().for_each(|priority| self.recall(Recall { priority, position: None }));
    }

    /// Notes whether a partition has unread records of this priority, which lower ones wait for.
    pub fn set_unread(
        &mut self,
        partition: PartitionHandle,
        unread: Option<Priority>,
        now: Timestamp,
    ) {
        let unread = unread.filter(|_| self.weights.is_none());
        self.unread.set(partition, unread.map(|priority| (priority, now + self.lease)));
    }

    pub fn note_report(&mut self, report: &Report) {
        let failures = report.others.iter().filter(|(_, outcome)| outcome.is_retried()).count();
        let before = if report.done().next().is_some() { 0 } else { self.failures_in_a_row };
        self.failures_in_a_row = before.saturating_add(failures as u32);
        self.has_new_failure |= failures > 0;
    }

    pub fn observe(&mut self, fronts: &LaneFronts, now: Timestamp) {
        self.queues.iter_mut().zip(fronts).for_each(|(queue, front)| queue.window.observe(*front));
        self.observed_at = now;
    }

    /// Chooses what to publish, and adds it to the decisions.
    pub fn dispatch(
        &mut self,
        cx: &mut DispatchContext<'_>,
        decisions: &mut Decisions,
        now: Timestamp,
    ) {
        self.queues.iter_mut().for_each(|queue| queue.window.advance_time(now));
        self.unread.expire(now, now + self.lease);
        self.observed_at = self.observed_at.min(now);
        self.align_weights();

        self.publish_given_up(cx, &mut decisions.runs);
        let is_failing = self.failures_in_a_row >= Breaker::THRESHOLD;
        let wants_samples = std::mem::take(&mut self.has_new_failure) && is_failing;
        for priority in cx.rules.priorities() {
            self.fill_window(cx, priority, &mut decisions.runs);
            if wants_samples {
                self.publish_samples(cx, priority, &mut decisions.runs);
            }
            let queue = &mut self.queues[priority.index()];
            queue.had_work = queue.ready.first_rank().is_some() || queue.window.unclaimed() > 0;
        }

        // Workers that have emptied a lane must not go on to the next while its priority has more.
        // But while every call fails, their probes must be able to reach any message.
        let backlog = self.most_urgent_backlog();
        let closes_lanes = backlog.filter(|_| self.weights.is_none() && !is_failing);
        decisions.summary.unread_priority = self.unread.most_urgent();
        decisions.lowest_claimable =
            closes_lanes.into_iter().chain(self.unread.most_urgent()).min();
        decisions.needs_lane_fronts = backlog.is_some() && now >= self.observed_at + POLL_INTERVAL;
        decisions.interleaves_lanes = self.weights.is_some();
        decisions.recalls = std::mem::take(&mut self.recalls);
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        let refill = all_priorities().any(|priority| self.can_publish(priority));
        let poll = self.most_urgent_backlog().map(|_| self.observed_at + POLL_INTERVAL);
        [refill.then_some(Timestamp(0)), poll, self.unread.next_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn most_urgent_backlog(&self) -> Option<Priority> {
        all_priorities().find(|priority| self.queues[priority.index()].ready.first_rank().is_some())
    }

    fn window_size(&self, priority: Priority) -> usize {
        self.queues[priority.index()].window.size(self.min_window)
    }

    /// A window is refilled only once a quarter of it is free, so that the new runs are not tiny.
    fn can_publish(&self, priority: Priority) -> bool {
        let PriorityQueue { ready, window, .. } = &self.queues[priority.index()];
        let Some(rank) = ready.first_rank() else { return false };
        let (size, unclaimed) = (self.window_size(priority), window.unclaimed());
        match &self.weights {
            Some(weights) if weights.is_exhausted(priority) => false,
            _ if rank < self.newest_published(priority) => unclaimed < 2 * size,
            _ => unclaimed <= size - size / 4,
        }
    }

    /// A message that is older than this, such as a retry that has fallen due, belongs in front of
    /// published ones. It may overfill the window by as much again, so that it need not wait for
    /// them. Under weights a position says nothing about age, and the window is short anyway.
    fn newest_published(&self, priority: Priority) -> u64 {
        let positions = self.queues[priority.index()].window.positions();
        positions.filter(|_| self.weights.is_none()).map_or(0, |(_, last)| last)
    }

    fn fill_window(
        &mut self,
        cx: &mut DispatchContext<'_>,
        priority: Priority,
        runs: &mut Vec<Run>,
    ) {
        if !self.can_publish(priority) {
            return;
        }
        let (size, newest) = (self.window_size(priority), self.newest_published(priority));
        let queue = &mut self.queues[priority.index()];
        let (mut chosen, mut unclaimed) = (Vec::new(), queue.window.unclaimed());
        queue.ready.take_while(|age_rank, message| {
            let has_room = unclaimed < if age_rank < newest { 2 * size } else { size };
            if has_room {
                unclaimed += choose(cx, &mut chosen, (age_rank, message), priority);
            }
            has_room
        });
        self.publish(cx, chosen, priority, runs);
    }

    /// A worker whose calls all fail backs off, and probes its handler with the newest message or
    /// a random one. Those must come from the whole backlog, or a stretch of bad messages that is
    /// longer than the window would look like an outage that never ends.
    fn publish_samples(
        &mut self,
        cx: &mut DispatchContext<'_>,
        priority: Priority,
        runs: &mut Vec<Run>,
    ) {
        for fraction in [cx.random.f64(), 1.0] {
            let (size, mut chosen) = (self.window_size(priority), Vec::new());
            let queue = &mut self.queues[priority.index()];
            if queue.window.unclaimed() < 2 * size
                && let Some(sample) = queue.ready.take_at(fraction)
            {
                choose(cx, &mut chosen, sample, priority);
            }
            self.publish(cx, chosen, priority, runs);
        }
    }

    fn publish_given_up(&mut self, cx: &mut DispatchContext<'_>, runs: &mut Vec<Run>) {
        let mut letters = Vec::new();
        let mut checks: [Vec<ChosenMessage>; Priority::LIMIT] = Default::default();
        self.given_up.sort_unstable();
        self.given_up.dedup();
        for message in self.given_up.drain(..) {
            // A prioritizer that was replaced may hear that its successor has finished the message.
            let list = match cx.table.state_if_present(message) {
                Some(MessageState::DeadLettering) => &mut letters,
                Some(MessageState::CheckingReceipt) => {
                    &mut checks[cx.table.get(message).priority.index()]
                }
                _ => continue,
            };
            let partition = cx.table.batch(message.batch).partition;
            list.push(ChosenMessage { partition, age_rank: age_rank(cx.table, message), message });
        }
        for (priority, checks) in all_priorities().zip(checks) {
            self.publish(cx, checks, priority, runs);
        }
        letters.sort_by_key(|of| (of.partition, of.age_rank, cx.table.entry(of.message).offset));
        let mut packer = RunPacker { table: cx.table, keys: cx.keys, rules: cx.rules };
        let mut rest = letters.as_slice();
        while let Some(first) = rest.first() {
            runs.push(packer.pack(&mut rest, Lane::Dead, first.age_rank, MAX_RUN_LETTERS));
        }
    }

    /// Packs chosen messages of one priority into runs, and counts those in its window.
    fn publish(
        &mut self,
        cx: &mut DispatchContext<'_>,
        mut chosen: Vec<ChosenMessage>,
        priority: Priority,
        runs: &mut Vec<Run>,
    ) {
        let limit = match self.weights {
            Some(_) => (self.window_size(priority) / WEIGHTED_RUNS).min(MAX_RUN_MESSAGES),
            None => MAX_RUN_MESSAGES,
        };
        // A run is of one partition, so mixed partitions would make many short runs.
        chosen.sort_by_key(|chosen| chosen.partition);
        let mut packer = RunPacker { table: cx.table, keys: cx.keys, rules: cx.rules };
        let mut rest = chosen.as_slice();
        while let Some(first) = rest.first() {
            let position = self.weights.as_ref().map_or(first.age_rank, |of| of.position(priority));
            let run = packer.pack(&mut rest, Lane::Work(priority), position, limit);
            if let Some(weights) = &mut self.weights {
                weights.count(priority, run.entries.len());
            }
            self.queues[priority.index()].window.publish(run.header.order(), run.entries.len());
            runs.push(run);
        }
    }

    /// Prepares the weights' counters for publishing.
    fn align_weights(&mut self) {
        if self.weights.is_none() {
            return;
        }
        // Long runs that were cut for a quick handler would be very long turns for a slow one.
        for priority in all_priorities() {
            let most = 4 * self.window_size(priority) + MAX_RUN_MESSAGES;
            if self.queues[priority.index()].window.unclaimed() > most {
                self.recall(Recall { priority, position: None });
            }
        }
        let (Some(weights), queues) = (&mut self.weights, &self.queues) else { return };
        let next_claim =
            |(priority, queue): (Priority, &PriorityQueue)| match queue.window.positions() {
                Some((first, _)) => Some(first),
                None => (queue.had_work && queue.ready.first_rank().is_some())
                    .then(|| weights.position(priority)),
            };
        let workers_position = all_priorities().zip(queues).filter_map(next_claim).min();
        let furthest = || all_priorities().map(|priority| weights.position(priority)).max();
        let workers_position = workers_position.or_else(furthest).unwrap_or(0);
        for (priority, _) in all_priorities().zip(queues).filter(|(_, queue)| !queue.had_work) {
            weights.catch_up(priority, workers_position);
        }
        if queues.iter().all(|queue| queue.window.unclaimed() == 0) {
            weights.rebase(workers_position);
        }
    }
}

/// Marks a message, with as much of its chain as may follow it, as published. Returns how many
/// messages that is, which is zero if it is no longer ready at this priority.
#[inline]
fn choose(
    cx: &mut DispatchContext<'_>,
    chosen: &mut Vec<ChosenMessage>,
    (age_rank, message): (u64, MessageHandle),
    priority: Priority,
) -> usize {
    if cx.table.state_if_present(message) != Some(MessageState::Ready) {
        return 0;
    }
    let tracked = cx.table.get(message);
    let count = match tracked.chain {
        Some(chain) => cx.keys.publish(cx.table, cx.unsettled, (chain, message), priority),
        None if tracked.priority == priority => {
            cx.table.set_state(message, MessageState::Published);
            1
        }
        None => 0,
    };
    if count > 0 {
        let partition = cx.table.batch(message.batch).partition;
        chosen.push(ChosenMessage { partition, age_rank, message });
    }
    count as usize
}

fn all_priorities() -> impl Iterator<Item = Priority> {
    (0..Priority::LIMIT as u8).map(Priority)
}

#[cfg(test)]
mod tests;
