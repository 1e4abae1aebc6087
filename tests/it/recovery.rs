//! Redis is disposable: whatever happens to it, or to the group's offsets, nothing is lost.

use offramp_protocol::decode_metadata;
use offramp_tests::{Kafka, Proxy, Record, Redis, Reply, Scenario, wait};
use serde_json::json;

use crate::common::{seconds, stage, use_priorities};

fn has_calls(s: &Scenario, count: usize) -> bool {
    s.handler.count(|_| true) == count
}

#[test]
fn losing_redis_repeats_only_the_message_that_holds_the_commit() {
    const ALL: u64 = 200_001;
    let s = Scenario::new();
    s.set("handler", json!({ "type": "noop", "fail_every": 1_000_000 }));
    s.set("retry.backoff", "1h").set("retry.max_backoff", "1h");
    s.produce(0..ALL);
    s.run();
    s.await_status("all but one done", |queue| queue.done_total == ALL - 1 && queue.parked == 1);
    s.until("a commit that knows of them", || {
        let commit = s.group.commit_of(&s.topic, 0).unwrap();
        let mark = decode_metadata(commit.metadata.as_ref()).unwrap().unwrap();
        mark.unfinished.offsets.count_below(ALL as i64) == 1
    });
    s.redis.flush();

    let status = s.await_status("the held one to be back", |queue| {
        queue.parked == 1 && queue.unread == Some(0)
    });
    assert_eq!((status.done_total, status.ready, status.running), (0, 0, 0));
    assert_eq!(s.committed(0), Some(0));
}

#[test]
fn losing_redis_does_not_repeat_what_look_ahead_has_finished() {
    let s = Scenario::new();
    use_priorities(&s);
    s.set("concurrency", 4).set("max_staged", "256KiB");
    let gate = s.handler.hold(|call| call.number() == 0);
    let slow = Reply::ok().held_by(&gate);
    s.handler.reply(move |call| if call.number() % 10 == 9 { Reply::ok() } else { slow.clone() });
    s.produce_with(0..300, |record| {
        let level = if record.number() % 10 == 9 { "high" } else { "low" };
        record.priority(level).padded(1024)
    });
    let staging = s.run_without_workers();
    s.await_status("every urgent one staged", |queue| queue.priority("high").ready == 30);
    s.run_only("worker");
    s.await_status("every urgent one done", |queue| queue.done_total == 30);
    staging.stop();
    s.redis.flush();

    gate.open();
    s.run_without_workers();
    s.await_drained();
    s.handler.assert_none_lost(0..300);
    assert_eq!(s.handler.count(|call| call.number() % 10 == 9), 30);
}

#[test]
fn an_old_snapshot_is_noticed_busy_or_idle() {
    let s = Scenario::with_partitions(2);
    s.set("concurrency", 4);
    s.handler.reply(|_| Reply::ok().after_ms(10));
    s.produce(0..400);
    s.run_apart();
    s.await_calls(100);
    s.redis.snapshot();
    s.await_calls(250);
    s.redis.restart();
    s.await_drained();
    s.handler.assert_none_lost(0..400);

    s.redis.restart();
    s.await_problem("state_lost");
    s.produce(400..450);
    s.await_drained();
    s.handler.assert_none_lost(0..450);
    s.await_status("an empty queue", |queue| queue.is_idle() && queue.staged_bytes == 0);
}

#[test]
fn a_failover_to_a_stale_replica_loses_nothing() {
    let s = Scenario::new();
    let replica = Redis::new(&[]);
    s.set("concurrency", 4);
    s.handler.reply(|_| Reply::ok().after_ms(10));
    s.produce(0..200);
    s.run();
    s.redis.query::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    replica.query::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    replica.query::<()>(&["REPLICAOF", "127.0.0.1", &s.redis.port().to_string()]);
    s.until("a replica with batches", || !replica.keys("*batch*").is_empty() || has_calls(&s, 200));
    replica.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    s.produce(200..400);
    s.await_calls(250);

    // The address that the services know takes over the replica's data, and then leads again.
    s.redis.query::<()>(&["REPLICAOF", "127.0.0.1", &replica.port().to_string()]);
    s.until("the stale data", || s.redis.info::<String>("master_link_status") == "up");
    s.redis.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    s.await_drained();
    s.handler.assert_none_lost(0..400);
}

#[test]
fn whichever_key_is_evicted_nothing_is_lost() {
    let s = Scenario::builder().redis(&["--rename-command", "CONFIG", ""]).build();
    let staging = stage(&s, 0);
    let keys = ["batch:*", "indexes", "v2:cursors", "inbox", "runs", "lanes", "v2:state"];
    for (round, key) in (0..).zip(keys) {
        s.produce(round * 10..round * 10 + 10);
        s.await_status("ten staged", |queue| queue.ready == 10);
        let found = s.redis.keys(&format!("*:{key}"));
        s.redis.query::<()>(&["DEL", &found[0]]);
        let worker = s.run_only("worker");
        s.await_drained();
        worker.stop();
    }
    s.handler.assert_none_lost(0..70);
    assert!(staging.log().contains("restarts from what Kafka has"));
    s.await_problem("state_lost");
}

#[test]
fn a_frozen_redis_is_named_and_costs_no_claim() {
    let s = Scenario::new();
    let gate = s.handler.hold(|call| call.number() == 0);
    s.produce(0..20);
    let process = s.run();
    s.await_successes(19);
    s.redis.freeze();
    process.await_log(&format!("waiting for Redis at {}", s.redis.address()));
    s.redis.thaw();

    s.produce(20..40);
    s.await_successes(39);
    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..40);
}

#[test]
fn dropped_replies_strand_and_repeat_nothing() {
    let s = Scenario::with_partitions(2);
    let proxy = Proxy::to(s.redis.port());
    s.set("concurrency", 4).set("lease", "60s");
    s.handler.reply(|_| Reply::ok().after_ms(10));
    s.produce(0..300);
    s.start(&["run", "--redis", &format!("redis://{}", proxy.address())]);
    for round in 1..=2 {
        s.await_calls(round * 80);
        let before = proxy.dropped();
        proxy.drop_replies();
        s.produce(200 + round as u64 * 100..300 + round as u64 * 100);
        s.until("some dropped replies", || proxy.dropped() >= before + 4);
        proxy.cut();
        proxy.restore();
    }
    s.await_drained();
    s.handler.assert_each_once(0..500);
}

#[test]
fn a_topic_that_is_created_anew_under_a_running_queue() {
    let s = Scenario::new();
    s.produce(0..20);
    s.run();
    s.await_drained();
    // Fewer records than the old cursor, and then more.
    for numbers in [20..25, 25..70] {
        s.kafka.delete_topic(&s.topic);
        s.kafka.create_topic(&s.topic, 1, &[]);
        s.kafka.producer(&[]).send(&s.topic, numbers.clone().map(Record::numbered));
        s.await_drained();
        s.handler.assert_none_lost(0..numbers.end);
    }
    s.await_problem("topic_recreated");
}

#[test]
fn an_offset_that_was_reset_while_stopped_is_honoured_before_any_work() {
    let s = Scenario::new();
    s.produce(0..100);
    stage(&s, 100).stop();
    s.group.commit(&s.topic, 0, 90);
    s.run_until_drained();
    s.handler.assert_each_once(90..100);
}

#[test]
fn a_commit_that_a_stale_committer_lowered_is_repaired() {
    let s = Scenario::new();
    s.produce(0..10);
    s.run();
    s.await_drained();
    let stale = s.group.commit_of(&s.topic, 0).unwrap();
    s.produce(10..20);
    s.await_drained();
    s.group.commit_with_metadata(&s.topic, 0, &stale);
    s.await_committed(0, 20);
    s.handler.assert_each_once(0..20);
}

#[test]
fn another_group_waits_for_a_seek() {
    let s = Scenario::new();
    s.produce(0..10);
    s.run_until_drained();
    let other = s.kafka.group(&format!("{}-other", s.group.name()));
    s.set("group", other.name());
    s.run();
    assert!(s.await_problem("other_origin").remedy.contains("seek"));
    assert_eq!(other.committed(&s.topic, 0), None);
}

#[test]
#[ignore = "Kafka needs over a minute to expire an offset"]
fn offsets_that_expire_while_idle_are_committed_again() {
    let expiring = ["offsets.retention.minutes=1", "offsets.retention.check.interval.ms=5000"];
    let s = Scenario::builder().kafka(Kafka::private(&expiring)).build();
    s.produce(0..10);
    let worker = s.run_only("ingestor,prioritizer,worker");
    let committer = s.run_only("committer");
    s.await_drained();
    committer.freeze();
    wait::within(seconds(180), "the offset to expire", || s.committed(0).is_none().then_some(()));
    committer.thaw();
    s.await_committed(0, 10);
    assert!(worker.is_running() && has_calls(&s, 10));
}

#[test]
fn staged_work_waits_while_plain_consumers_are_back_in_the_group() {
    let s = Scenario::new();
    s.produce(0..10);
    stage(&s, 10).stop();
    let member = s.group.join(&s.topic);
    s.group.await_members(1);
    s.run();
    s.await_problem("group_in_use");
    s.await_status("a worker", |queue| queue.workers == 1);
    wait::throughout(seconds(1), "nothing runs", || has_calls(&s, 0));
    drop(member);
    s.await_drained();
    s.handler.assert_each_once(0..10);
}
