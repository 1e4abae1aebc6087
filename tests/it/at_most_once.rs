//! `delivery = "at-most-once"`: nothing runs twice, and what may not have run is a dead letter.

use std::collections::BTreeSet;
use std::ops::Range;

use offramp_tests::{Record, Reply, Scenario};
use serde_json::json;

use crate::common::await_next_commits;

fn scenario() -> Scenario {
    let s = Scenario::new();
    s.set("delivery", "at-most-once").set("concurrency", 4);
    s
}

fn letters(s: &Scenario, reason: &str) -> BTreeSet<u64> {
    let all = s.dead_letters();
    all.iter()
        .filter(|letter| letter.header_text("offramp-reason") == reason)
        .map(Record::number)
        .collect()
}

/// The commit runs ahead, so it does not say that the work is over.
#[track_caller]
fn assert_each_ran_once_or_is_unknown(s: &Scenario, all: Range<u64>) {
    s.until("each message to run or become a letter", || {
        let accounted: BTreeSet<_> =
            s.handler.numbers().into_iter().chain(letters(s, "unknown")).collect();
        accounted == all.clone().collect()
    });
    s.await_status("an idle queue", |queue| queue.is_idle());
    let calls = s.handler.numbers();
    assert_eq!(calls.len(), BTreeSet::from_iter(&calls).len(), "a message ran twice");
}

#[test]
fn the_commit_comes_first_but_only_a_little_ahead() {
    let s = scenario();
    let gate = s.handler.hold(|_| true);
    s.produce(0..500);
    s.run();
    s.await_calls(4);
    let committed = s.committed(0).unwrap();
    assert!((4..250).contains(&committed), "{committed}");
    gate.open();
    assert_each_ran_once_or_is_unknown(&s, 0..500);
    s.handler.assert_each_once(0..500);
}

#[test]
fn nothing_runs_without_a_committer() {
    let s = scenario();
    s.run_until_drained();
    s.produce(0..10);
    s.run_only("ingestor,prioritizer,worker");
    s.await_status("ten staged and a worker", |queue| queue.ready == 10 && queue.workers == 1);
    s.handler.assert_each_once([]);
    s.run_only("committer");
    s.await_successes(10);
}

#[test]
fn a_failure_is_a_dead_letter_and_busy_is_offered_again() {
    let s = scenario();
    let offered = std::sync::atomic::AtomicBool::new(false);
    s.handler.reply(move |call| match call.number() {
        0 => Reply::status(500),
        1 if !offered.swap(true, std::sync::atomic::Ordering::Relaxed) => Reply::status(429),
        _ => Reply::ok(),
    });
    s.produce(0..3);
    s.run_until_drained();
    assert_eq!([0, 1, 2].map(|number| s.handler.calls_of(number).len()), [1, 2, 1]);
    assert_eq!(letters(&s, "exhausted"), [0].into());
}

#[test]
fn what_a_killed_or_stopped_worker_had_becomes_a_dead_letter() {
    let s = scenario();
    s.set("shutdown_timeout", "100ms");
    s.handler.hold(|call| [10, 60].contains(&call.number()));
    s.run_without_workers();
    for (held, numbers) in [(10, 0..50), (60, 50..100)] {
        s.produce(numbers.clone());
        let worker = s.run_only("worker");
        s.await_status("one call left", |queue| {
            queue.running == 1 && queue.ready == 0 && queue.unread == Some(0)
        });
        s.await_call_of(held);
        if held == 10 {
            worker.kill()
        } else {
            worker.stop()
        }
        assert_each_ran_once_or_is_unknown(&s, 0..numbers.end);
    }
    assert_eq!(letters(&s, "unknown"), [10, 60].into());
}

#[test]
fn what_was_staged_of_a_topic_that_is_taken_away_does_not_hold_the_queue() {
    let s = scenario();
    let other = s.add_topic(1);
    s.set("topics", json!([s.topic, other]));
    s.send_to(&other, (100..600).map(Record::numbered));
    let first = s.run_without_workers();
    s.await_status("all staged", |queue| queue.ready == 500);
    first.stop();

    s.set("topics", json!([s.topic]));
    s.produce(0..10);
    s.run_until_drained();
    assert_eq!(s.handler.count(|call| call.topic() == s.topic), 10);
    assert!(s.group.committed(&other, 0) < Some(500), "the rest stays for whoever reads on");
}

#[test]
fn neither_a_flush_nor_an_old_snapshot_repeats_anything() {
    let s = scenario();
    s.set("order", "key");
    s.handler.reply(|_| Reply::ok().after_ms(20));
    s.produce_keyed(0..900, 50);
    s.run_apart();
    s.await_calls(50);
    s.redis.snapshot();
    s.await_calls(150);
    s.redis.restart();
    s.await_problem("messages_lost");
    s.await_calls(250);
    s.redis.flush();
    assert_each_ran_once_or_is_unknown(&s, 0..900);
}

#[test]
fn a_loss_of_redis_puts_little_in_doubt_though_the_commit_has_passed_a_busy_key() {
    let s = scenario();
    s.handler.reply(|_| Reply::ok().after_ms(20));
    s.produce_keyed(0..3_000, 1);
    s.produce_with(3_000..6_000, |record| {
        let key = record.number().to_string();
        record.key(key)
    });
    s.run();
    s.await_calls(300);
    s.until("a commit past the busy key", || s.committed(0) > Some(3_000));
    s.redis.flush();

    // The second loss comes while the checkpoint cannot be written.
    s.await_calls(600);
    let compacted = ("cleanup.policy", "compact");
    s.kafka.configure_topic(&s.state_topic(), &[compacted, ("max.message.bytes", "1")]);
    s.await_problem("checkpoint_unavailable");
    await_next_commits(&s);
    s.redis.flush();
    s.kafka.configure_topic(&s.state_topic(), &[compacted]);

    let busy_calls = || s.handler.count(|call| call.number() < 3_000);
    let before = busy_calls();
    s.handler.reply(|_| Reply::ok());
    s.until("the busy key to go on", || busy_calls() > before + 100);
    s.await_status("every letter written", |queue| queue.unread == Some(0) && queue.parked == 0);
    let calls = s.handler.numbers();
    assert_eq!(calls.len(), BTreeSet::from_iter(&calls).len(), "a message ran twice");
    // Until the last loss, no more than 200 messages could run in a second.
    let unknown = letters(&s, "unknown").len();
    assert!((1..1_000).contains(&unknown), "{unknown}");
}
