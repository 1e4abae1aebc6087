//! Tests of which messages wait for a call whose outcome is unknown, and of which are suspected
//! when a worker is lost.

use offramp_core::{
    CalledMessage, Decisions, Event, IndexEntry, Offset, Order, Outcome, Partition,
    SchedulerSettings, SettledCall, Settling, Token, UnsettledCall,
};

use crate::queue::TOPIC;
use crate::queue::{TestQueue, message, settings};

const CALL: Token = Token(7);
const NONE: [Offset; 0] = [];
/// Longer than the lease, of 10 s.
const SETTLE_MS: u64 = 15_000;

fn over_http() -> TestQueue {
    let settle = std::time::Duration::from_millis(SETTLE_MS);
    let settling = Settling { settle, outlives_worker: true };
    TestQueue::new(SchedulerSettings { settling, ..settings(Order::Auto) })
}

fn offsets(queue: &TestQueue, decisions: &Decisions) -> Vec<Offset> {
    queue.runs(decisions).into_iter().flat_map(|(_, offsets)| offsets).collect()
}

fn published_after(queue: &mut TestQueue, millis: u64) -> Vec<Offset> {
    let decisions = queue.wait(millis);
    offsets(queue, &decisions)
}

/// Of the key's two messages, the first one's call has timed out.
fn timed_out() -> TestQueue {
    let mut queue = over_http();
    queue.stage(&[0, 1].map(message));
    let partition = Partition::new(TOPIC, 0);
    let of = Some(CalledMessage { message: queue.messages[&0], partition, offset: 0, key: 1 });
    queue.handle(Event::Unsettled(UnsettledCall { id: CALL, since: queue.now, of }));
    queue.report(0, Outcome::Retry { after: None, error: "timed out".into() });
    queue.report(1, Outcome::Returned);
    queue
}

#[test]
fn the_retry_runs_but_the_next_message_waits_for_settle() {
    let mut queue = timed_out();
    assert_eq!(published_after(&mut queue, 2_000), [0]);
    queue.report(0, Outcome::Done);
    assert_eq!(published_after(&mut queue, SETTLE_MS - 2_001), NONE);
    assert_eq!(published_after(&mut queue, 1), [1]);
}

#[test]
fn any_answer_ends_the_wait() {
    let mut queue = timed_out();
    assert_eq!(published_after(&mut queue, 2_000), [0]);
    queue.report(0, Outcome::Done);
    queue.handle(Event::Settled(SettledCall { id: CALL, succeeded: false }));
    assert_eq!(published_after(&mut queue, 0), [1]);
}

#[test]
fn a_late_success_finishes_the_message_without_a_retry() {
    let mut queue = timed_out();
    queue.handle(Event::Settled(SettledCall { id: CALL, succeeded: true }));
    let decisions = queue.decide();
    assert_eq!((offsets(&queue, &decisions), decisions.summary.totals.done), (vec![1], 1));
}

#[test]
fn a_late_success_outweighs_the_failure_of_the_retry() {
    let mut queue = timed_out();
    assert_eq!(published_after(&mut queue, 2_000), [0]);
    queue.handle(Event::Settled(SettledCall { id: CALL, succeeded: true }));
    assert_eq!(published_after(&mut queue, 0), NONE);
    queue.report(0, Outcome::Reject { error: "it is there already".into() });
    assert_eq!(published_after(&mut queue, 0), [1]);
}

#[test]
fn a_lost_workers_call_counts_from_its_last_heartbeat() {
    let mut queue = over_http();
    let run = queue.stage(&[0, 1].map(message)).runs.remove(0);
    queue.handle(Event::Revoked(run));
    assert_eq!(published_after(&mut queue, 0), [0]);
    queue.report(0, Outcome::Done);
    assert_eq!(published_after(&mut queue, 4_999), NONE);
    assert_eq!(published_after(&mut queue, 1), [1]);
}

#[test]
fn after_a_loss_of_redis_only_ordered_messages_wait() {
    let mut queue = over_http();
    queue.handle(Event::Unsettled(UnsettledCall { id: CALL, since: queue.now, of: None }));
    let decisions = queue.stage(&[message(0), IndexEntry { key: 0, ..message(1) }]);
    assert_eq!(offsets(&queue, &decisions), [1]);
    assert_eq!(published_after(&mut queue, SETTLE_MS), [0]);
}

#[test]
fn messages_that_waited_behind_a_lost_call_are_not_suspected() {
    let mut queue = TestQueue::new(settings(Order::Auto));
    let mut runs = queue.stage(&[0, 1, 2].map(message)).runs;
    for _ in 0..2 {
        queue.handle(Event::Revoked(runs.remove(0)));
        runs = queue.decide().runs;
    }
    assert!(runs[0].header.alone);
    queue.report(0, Outcome::Done);
    assert!(!queue.decide().runs[0].header.alone);
}

#[test]
fn a_call_that_never_arrived_spends_no_attempt_while_others_succeed() {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&[0, 1, 2, 3, 4, 5].map(message));
    for other in 1..=5 {
        queue.report(other, Outcome::Done);
        queue.report(0, Outcome::Unreached { error: "too many open files".into() });
        assert_eq!(queue.wait(2_000).runs[0].entries[0].attempt, 1);
    }
}
