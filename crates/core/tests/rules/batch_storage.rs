//! Examples of how the scheduler copies mostly finished batches and notices missing ones.

use std::time::Duration;

use offramp_core::{Order, Outcome, Scheduler, Snapshot, Summary, Timestamp};

use crate::queue::{TestQueue, message, settings, staged};

/// Ten messages, of which only 3 and 4 are unfinished.
fn with_stragglers() -> TestQueue {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&Vec::from_iter((0..10).map(message)));
    (0..3).chain(5..10).for_each(|offset| queue.report(offset, Outcome::Done));
    queue
}

#[test]
fn parked_stragglers_are_copied_and_charged_as_parked() {
    let mut queue = with_stragglers();
    let failure = Outcome::Retry { after: Some(Duration::from_secs(3_600)), error: String::new() };
    [3, 4].into_iter().for_each(|offset| queue.report(offset, failure.clone()));
    let decisions = queue.decide();
    let copying = &decisions.copies[0];
    assert_eq!(
        copying.ranges.iter().map(|of| (of.start, of.end)).collect::<Vec<_>>(),
        [(3_000, 5_000)]
    );
    assert_eq!(decisions.freed, [copying.from]);
    let usage: Vec<_> = decisions
        .usage
        .iter()
        .map(|usage| (usage.kind == offramp_core::UsageKind::Parked, usage.bytes))
        .collect();
    assert_eq!(usage, [(false, -10_832), (true, 2_640)]);

    let run = queue.wait(3_600_001).runs.remove(0);
    assert_eq!(run.header.payloads, [copying.index.id]);
    assert_eq!((run.entries[1].ordinal, run.entries[1].start), (4, 1_000));
}

#[test]
fn running_stragglers_are_copied_once_the_workers_are_past_them() {
    let mut queue = with_stragglers();
    assert_eq!(queue.wait(5_000).copies, []);
    queue.stage(&[message(10)]);
    queue.report(10, Outcome::Done);
    assert_eq!(queue.wait(500).copies.len(), 1);

    queue.report(3, Outcome::Missing { revision: 0 });
    let decisions = queue.decide();
    assert_eq!((decisions.batch_lost, decisions.runs[0].header.payloads[0].revision), (false, 1));
    queue.report(3, Outcome::Missing { revision: 1 });
    assert!(queue.decide().batch_lost);
}

#[test]
fn a_takeover_notices_a_batch_that_is_gone() {
    let snapshot =
        Snapshot { summary: Summary { batches: 1, ..Summary::default() }, ..Snapshot::default() };
    let mut scheduler = Scheduler::load(settings(Order::None), (snapshot, []), 1, Timestamp(0));
    let decisions = scheduler.take_decisions(Timestamp(0));
    assert!(decisions.batch_lost && !decisions.is_empty());
}

#[test]
fn a_read_only_scheduler_names_the_revision_that_redis_has() {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&Vec::from_iter((0..10).map(message)));
    (1..10).for_each(|offset| queue.report(offset, Outcome::Done));
    queue.report(0, Outcome::Retry { after: None, error: "no".into() });
    let revision = |queue: &TestQueue| {
        queue
            .scheduler
            .view()
            .details(&staged(0).partition, 0)
            .unwrap()
            .staged
            .unwrap()
            .payload
            .0
            .revision
    };
    queue.scheduler.advance(queue.now);
    assert_eq!(revision(&queue), 0);
    queue.decide();
    assert_eq!(revision(&queue), 1);
}
