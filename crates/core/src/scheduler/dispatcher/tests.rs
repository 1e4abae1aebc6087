use std::ops::Range;

use super::super::fixtures::{NOW, entry, settings, stage};
use super::*;
use crate::{IndexEntry, Offset, Order, Outcome};

const MIN_WINDOW: usize = SchedulerSettings::DEFAULT_MIN_WINDOW;
const NORMAL: Priority = Priority(0);
const LOW: Priority = Priority(1);

/// A dispatcher of unordered messages, with lanes like those in Redis.
struct Queue {
    settings: SchedulerSettings,
    dispatcher: Dispatcher,
    table: MessageTable,
    lanes: Vec<Run>,
    now: Timestamp,
}

impl Queue {
    fn new(weights: Option<Vec<u32>>) -> Self {
        let settings = SchedulerSettings { order: Order::None, weights, ..settings() };
        let dispatcher = Dispatcher::new(&settings);
        Self { settings, dispatcher, table: MessageTable::default(), lanes: Vec::new(), now: NOW }
    }

    fn stage(&mut self, offsets: Range<Offset>, priority: Priority) -> Vec<MessageHandle> {
        let entries = Vec::from_iter(offsets.map(|n| IndexEntry { priority, ..entry(n) }));
        let messages = stage(&mut self.table, &entries);
        messages.iter().for_each(|&message| self.offer(message));
        messages
    }

    fn offer(&mut self, message: MessageHandle) {
        self.table.set_state(message, MessageState::Ready);
        self.dispatcher.offer(&self.table, message, self.table.get(message).priority);
    }

    fn step(&mut self) -> Decisions {
        let mut cx = DispatchContext {
            table: &mut self.table,
            keys: &mut KeyOrder::new(&self.settings),
            unsettled: &UnsettledCalls::new(&self.settings, []),
            rules: &self.settings.rules,
            random: &mut fastrand::Rng::with_seed(1),
        };
        let mut decisions = Decisions::default();
        self.dispatcher.dispatch(&mut cx, &mut decisions, self.now);
        let is_recalled = |run: &mut Run| {
            decisions.recalls.iter().any(|of| run.header.lane == Lane::Work(of.priority))
        };
        let recalled = Vec::from_iter(self.lanes.extract_if(.., is_recalled));
        let front = |n| {
            let mut lane =
                self.lanes.iter().filter(|run| run.header.lane == Lane::Work(Priority(n as u8)));
            lane.next().map(|run| run.header.order())
        };
        self.dispatcher.observe(&std::array::from_fn(front), self.now);
        self.lanes.extend(decisions.runs.clone());
        let interleaves = self.settings.weights.is_some();
        self.lanes.sort_by_key(|run| {
            (
                Some(run.header.lane).filter(|_| !interleaves),
                run.header.order().position,
                run.header.lane,
            )
        });
        for message in recalled.iter().flat_map(Run::messages) {
            self.offer(self.table.find(message).unwrap());
        }
        decisions
    }

    /// Claims up to so many messages, and returns their offsets and priorities.
    fn claim(&mut self, count: usize) -> Vec<(Offset, Priority)> {
        let mut claimed = Vec::new();
        while claimed.len() < count && !self.lanes.is_empty() {
            let run = &mut self.lanes[0];
            let entry = run.entries.remove(0);
            let message = self.table.find(run.message(&entry)).unwrap();
            claimed.push((self.table.entry(message).offset, entry.priority));
            if run.entries.is_empty() {
                self.lanes.remove(0);
            }
        }
        claimed
    }

    /// How many of `count` messages are of low priority, if one is claimed every `millis`.
    fn low_among(&mut self, count: usize, millis: u64) -> usize {
        let mut next = || loop {
            self.now.0 += millis;
            self.step();
            if let Some((_, priority)) = self.claim(1).pop() {
                break priority;
            }
        };
        (0..count).filter(|_| next() == LOW).count()
    }

    fn unclaimed(&self) -> usize {
        self.lanes.iter().map(|run| run.entries.len()).sum()
    }
}

#[test]
fn a_backlog_is_published_a_window_at_a_time_and_in_order() {
    let mut queue = Queue::new(None);
    queue.stage(0..50_000, NORMAL);
    let mut claimed = Vec::new();
    for _ in 0..110 {
        queue.now.0 += 1_000;
        queue.step();
        assert!(queue.unclaimed() <= MIN_WINDOW);
        claimed.extend(queue.claim(500).into_iter().map(|(offset, _)| offset));
    }
    assert_eq!(claimed, Vec::from_iter(0..50_000));
    assert_eq!(queue.dispatcher.next_deadline(), None);
}

#[test]
fn workers_that_claim_everything_and_report_nothing_get_ever_more() {
    let mut queue = Queue::new(None);
    queue.stage(0..100_000, NORMAL);
    let mut sizes = Vec::new();
    while let Some(deadline) = queue.dispatcher.next_deadline() {
        queue.now = queue.now.max(deadline);
        assert!(!queue.step().is_empty(), "a step that is left out would tell it nothing");
        sizes.extend(Some(queue.claim(usize::MAX).len()).filter(|&size| size > 0));
    }
    assert_eq!((sizes[..3].to_vec(), sizes.iter().sum()), (vec![4_096, 8_192, 16_384], 100_000));
}

#[test]
fn lower_lanes_are_closed_while_a_more_urgent_priority_has_unpublished_messages() {
    let mut queue = Queue::new(None);
    queue.stage(0..10, LOW);
    queue.stage(10..5_000, NORMAL);
    assert_eq!(queue.step().lowest_claimable, Some(NORMAL));
    queue.claim(MIN_WINDOW);
    queue.step();
    assert_eq!(queue.step().lowest_claimable, None);
}

#[test]
fn a_retry_that_falls_due_does_not_wait_behind_a_full_window() {
    let mut queue = Queue::new(None);
    let retry = queue.stage(0..1, NORMAL)[0];
    queue.step();
    queue.claim(1);
    queue.stage(1..10_000, NORMAL);
    queue.step();
    queue.offer(retry);
    queue.step();
    assert_eq!(queue.claim(1), [(0, NORMAL)]);
}

#[test]
fn while_every_call_fails_a_probe_can_reach_the_newest_message() {
    let mut queue = Queue::new(None);
    let first = queue.stage(0..20_000, NORMAL)[0];
    queue.step();
    let mut report = Report::default();
    for _ in 0..Breaker::THRESHOLD {
        report
            .push(queue.table.reference(first), Outcome::Retry { after: None, error: "no".into() });
    }
    queue.dispatcher.note_report(&report);
    assert_eq!(queue.step().lowest_claimable, None);
    assert_eq!(queue.lanes.last().unwrap().header.first_offset, 19_999);
}

#[test]
fn weights_give_each_priority_its_share_however_long_the_other_was_alone() {
    let mut queue = Queue::new(Some(vec![3, 1]));
    queue.stage(0..2_000, LOW);
    assert_eq!(queue.low_among(1_000, 100), 1_000);
    queue.stage(2_000..4_000, NORMAL);
    assert!(queue.low_among(8, 100) <= 3, "the newcomer waits for the other's window");
    assert!(queue.low_among(800, 100).abs_diff(200) <= 2);
}

#[test]
fn weights_hold_when_a_quick_handler_becomes_slow() {
    let mut queue = Queue::new(Some(vec![1, 1]));
    queue.stage(0..200_000, LOW);
    while queue.unclaimed() < 30_000 {
        queue.claim(usize::MAX);
        queue.step();
    }
    queue.stage(200_000..201_000, NORMAL);
    assert!(queue.low_among(100, 200).abs_diff(50) <= 10);
}

#[test]
fn positions_stay_within_what_redis_can_order() {
    let mut queue = Queue::new(Some(vec![1_000_000, 1]));
    queue.stage(0..100, LOW);
    queue.step();
    queue.dispatcher.weights.as_mut().unwrap().count(LOW, 8_796_070);
    assert_eq!(queue.low_among(100, 100), 100);
    assert!(queue.dispatcher.weights.unwrap().position(LOW) < 100_000_000);
}
