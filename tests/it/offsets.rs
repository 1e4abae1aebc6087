//! The group's offsets: where a queue starts, and what it leaves for others.

use offramp_tests::{Record, Scenario, wait};
use serde_json::json;

use crate::common::{park_failures, seconds};

#[test]
fn every_message_runs_once_and_is_committed() {
    let s = Scenario::with_partitions(3);
    s.produce(0..300);
    s.run();
    s.await_drained();
    s.produce(300..600);
    s.await_drained();
    s.handler.assert_each_once(0..600);

    let status = s.await_status("nothing left", |queue| queue.is_idle());
    assert_eq!((status.done_total, status.dead_total, status.staged_bytes), (600, 0, 0));
    let offsets: Vec<_> = status.partitions.iter().map(|p| (p.committed, p.end)).collect();
    assert_eq!(offsets, [(Some(200), Some(200)); 3]);
}

#[test]
fn one_open_call_holds_back_nothing_but_the_commit() {
    let s = Scenario::new();
    let gate = s.handler.hold(|call| call.number() == 7);
    s.produce(0..2_000);
    s.run();
    s.await_successes(1_999);
    s.await_committed(0, 7);
    wait::throughout(seconds(2), "the commit waits at 7", || s.committed(0) == Some(7));

    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..2_000);
}

#[test]
fn an_existing_groups_offsets_are_adopted() {
    let s = Scenario::with_partitions(2);
    s.produce(0..100);
    s.group.commit(&s.topic, 0, 20);
    s.group.commit(&s.topic, 1, 20);
    s.set("start", "latest");
    s.run_until_drained();
    s.handler.assert_each_once(40..100);
}

#[test]
fn a_plain_consumer_resumes_at_the_first_unfinished_message() {
    let s = Scenario::new();
    s.set("shutdown_timeout", "1s");
    s.handler.hold(|call| call.number() >= 60);
    s.produce(0..70);
    let run = s.run();
    s.await_committed(0, 60);
    run.stop();

    let read = s.group.join(&s.topic).consume(10);
    assert_eq!(read.iter().map(Record::number).collect::<Vec<_>>(), Vec::from_iter(60..70));
}

#[test]
fn a_queue_waits_for_the_groups_old_consumers_to_leave() {
    let s = Scenario::new();
    s.produce(0..50);
    let old = s.group.join(&s.topic);
    old.consume(10);
    s.run();
    assert!(s.await_problem("group_in_use").mentions(s.group.name()));
    old.consume(10);
    s.handler.assert_each_once([]);

    drop(old);
    s.await_drained();
    s.handler.assert_each_once(20..50);
    s.await_no_problem("group_in_use");
}

#[test]
fn start_latest_skips_the_backlog_once() {
    let s = Scenario::new();
    s.set("start", "latest");
    s.produce(0..50);
    let run = s.run();
    s.await_committed(0, 50);
    run.stop();

    // The start was committed, so what arrives meanwhile is not skipped, even with Redis lost.
    s.redis.flush();
    s.produce(50..60);
    s.run_until_drained();
    s.handler.assert_each_once(50..60);
}

#[test]
fn start_committed_waits_for_offsets() {
    let s = Scenario::new();
    s.set("start", "committed");
    s.produce(0..20);
    s.run();
    s.await_problem("no_offsets");
    assert_eq!(s.committed(0), None);

    s.group.commit(&s.topic, 0, 15);
    s.await_drained();
    s.handler.assert_each_once(15..20);
}

#[test]
fn start_earliest_begins_at_the_start_of_a_trimmed_log() {
    let s = Scenario::new();
    s.produce(0..100);
    s.kafka.delete_records(&s.topic, 0, 90);
    s.run_until_drained();
    s.handler.assert_each_once(90..100);
    assert!(s.status().problem("retention_loss").is_none(), "they were never the queue's");
}

#[test]
fn only_committed_transactions_run_and_the_lag_reaches_zero() {
    let s = Scenario::new();
    let producer = s.kafka.producer(&[("transactional.id", &s.topic)]);
    producer.commit(&s.topic, (0..10).map(Record::numbered));
    producer.abort(&s.topic, (100..110).map(Record::numbered));
    producer.commit(&s.topic, (10..20).map(Record::numbered));
    producer.abort(&s.topic, (110..120).map(Record::numbered));
    s.run();
    // Each transaction ends in a marker, which takes an offset.
    s.await_committed(0, 44);

    producer.abort(&s.topic, (120..125).map(Record::numbered));
    s.await_committed(0, 50);
    s.await_status("nothing unread", |queue| queue.is_idle());
    s.handler.assert_each_once(0..20);
}

#[test]
#[ignore = "it parks half a million messages"]
fn commits_that_together_outgrow_a_batch_of_the_broker_still_go_through() {
    const PARTITIONS: u64 = 450;
    const EACH: u64 = 2_100;
    let s = Scenario::with_partitions(PARTITIONS as i32);
    s.set("lease", "15s").set("handler", json!({ "type": "noop", "fail_every": 2 }));
    park_failures(&s);
    s.send((0..PARTITIONS * EACH).map(|n| Record::numbered(n).partition((n / EACH) as i32)));
    let first = s.run();
    wait::within(wait::patience() * 4, "every other message parked", || {
        std::thread::sleep(seconds(1));
        (s.status().parked == PARTITIONS * EACH / 2).then_some(())
    });
    first.stop();
    let marks = s.group.commit_of(&s.topic, 0).unwrap().metadata.len() as u64 * PARTITIONS;
    assert!(marks > 1 << 20, "the marks have only {marks} bytes");

    // A new committer commits every partition again, and opens none until that has succeeded.
    let topic = s.add_topic(1);
    s.send_to(&topic, [Record::numbered(0), Record::numbered(1)]);
    s.set("topics", json!([s.topic, topic])).set("handler", json!({ "type": "noop" }));
    s.run();
    s.await_drained_by(&s.group, &topic);
}
