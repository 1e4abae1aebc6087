use std::ops::Range;

use super::super::fixtures::{NOW, entry, settings, stage};
use super::*;
use crate::{Breaker, IndexEntry, Offset, Order, Outcome};

/// As in the fixture's settings.
const MIN_WINDOW: usize = 4096;
const NORMAL: Priority = Priority(0);
const LOW: Priority = Priority(1);

/// A dispatcher of unordered messages, with lanes like those in Redis.
struct Queue {
    settings: SchedulerSettings,
    dispatcher: Dispatcher,
    table: MessageTable,
    lanes: Vec<Run>,
    limits: ClaimLimits,
    now: Timestamp,
}

impl Queue {
    fn new(weights: Option<Vec<u32>>) -> Self {
        let settings = SchedulerSettings { order: Order::None, weights, ..settings() };
        let dispatcher = Dispatcher::new(&settings);
        Self {
            settings,
            dispatcher,
            table: MessageTable::default(),
            lanes: Vec::new(),
            limits: ClaimLimits::default(),
            now: NOW,
        }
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
            has_unknown_calls: false,
            rules: &self.settings.rules,
        };
        let mut decisions = Decisions::default();
        self.dispatcher.dispatch(&mut cx, &mut decisions, self.now);
        let is_recalled = |run: &mut Run| {
            decisions.recalls.iter().any(|of| {
                run.header.lane == Lane::Work(of.priority) && of.covers(run.header.position)
            })
        };
        let recalled = Vec::from_iter(self.lanes.extract_if(.., is_recalled));
        let front = |n| {
            let mut lane =
                self.lanes.iter().filter(|run| run.header.lane == Lane::Work(Priority(n as u8)));
            lane.next().map(|run| run.header.order())
        };
        self.dispatcher.observe(&std::array::from_fn(front), self.now);
        self.limits = decisions.claim_limits;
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
        let last = self.limits.interleave_to.unwrap_or(u64::MAX);
        while claimed.len() < count
            && self.lanes.first().is_some_and(|run| run.header.position <= last)
        {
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
    assert_eq!(queue.step().claim_limits.lowest_priority, Some(NORMAL));
    queue.claim(MIN_WINDOW);
    queue.step();
    assert_eq!(queue.step().claim_limits.lowest_priority, None);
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
fn while_every_call_fails_all_is_published_and_afterwards_it_is_taken_back() {
    let mut queue = Queue::new(None);
    let first = queue.stage(0..20_000, NORMAL)[0];
    let (mut failures, mut mixed) = (Report::default(), Report::default());
    mixed.push(queue.table.reference(first), Outcome::Done);
    for _ in 0..Breaker::THRESHOLD {
        let failure = Outcome::Retry { after: None, error: "no".into() };
        failures.push(queue.table.reference(first), failure.clone());
        mixed.push(queue.table.reference(first), failure);
    }
    let unclaimed_after = |queue: &mut Queue, report: &Report, millis| {
        queue.dispatcher.note_report(report, queue.now);
        queue.now.0 += millis;
        queue.step();
        queue.unclaimed()
    };
    assert_eq!(unclaimed_after(&mut queue, &mixed, 0), MIN_WINDOW);
    assert_eq!(unclaimed_after(&mut queue, &failures, 60_000), 20_000);
    queue.stage(20_000..20_001, NORMAL);
    assert_eq!(unclaimed_after(&mut queue, &failures, 0), 20_001);
    assert_eq!(unclaimed_after(&mut queue, &mixed, 0), 20_001);
    assert_eq!(unclaimed_after(&mut queue, &mixed, 3_000), MIN_WINDOW);
}

#[test]
fn a_retry_goes_first_also_after_a_quick_handler_has_become_slow() {
    let mut queue = Queue::new(None);
    let retry = queue.stage(0..200_000, NORMAL)[0];
    while queue.unclaimed() < 30_000 {
        queue.claim(usize::MAX);
        queue.step();
    }
    queue.now.0 += 1_000;
    queue.offer(retry);
    queue.step();
    assert_eq!(queue.claim(1), [(0, NORMAL)]);
}

#[test]
fn weights_hold_for_workers_that_claim_in_bursts() {
    let mut queue = Queue::new(Some(vec![9, 1]));
    queue.stage(0..5_000, NORMAL);
    queue.stage(5_000..10_000, LOW);
    let mut claimed = Vec::new();
    for burst in 1..=10 {
        for _ in 0..20 {
            queue.now.0 += 50;
            queue.step();
        }
        while claimed.len() < 100 * burst {
            queue.step();
            claimed.extend(queue.claim(100 * burst - claimed.len()));
        }
    }
    let low = claimed.iter().filter(|(_, priority)| *priority == LOW).count();
    assert!(low.abs_diff(100) <= 5, "{low} of 1,000");
}

#[test]
fn a_priority_with_little_work_saves_no_share_up() {
    let mut queue = Queue::new(Some(vec![1, 1]));
    queue.stage(0..5_000, LOW);
    for n in 0..100 {
        queue.stage(5_000 + n..5_001 + n, NORMAL);
        queue.now.0 += 1_000;
        queue.step();
        queue.claim(10);
    }
    queue.stage(6_000..7_000, NORMAL);
    assert!(queue.low_among(100, 100).abs_diff(50) <= 6);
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
