//! `kill -9` of each process, and the loss of Redis's contents.

use offramp_tests::{Call, Reply, SERVICES, Scenario};

use crate::common::stage;

#[test]
fn a_killed_ingestor_loses_and_repeats_nothing() {
    kill_mid_stream("ingestor").handler.assert_each_once(0..1_000);
}

#[test]
fn a_killed_prioritizer_loses_and_repeats_nothing() {
    kill_mid_stream("prioritizer").handler.assert_each_once(0..1_000);
}

#[test]
fn a_killed_committer_loses_and_repeats_nothing() {
    kill_mid_stream("committer").handler.assert_each_once(0..1_000);
}

#[test]
fn a_killed_worker_loses_nothing() {
    let s = kill_mid_stream("worker");
    s.handler.assert_none_lost(0..1_000);
    assert_eq!(s.handler.count(|call| call.attempt() > 1), 0, "a loss spends no attempt");
}

fn kill_mid_stream(service: &str) -> Scenario {
    let s = Scenario::with_partitions(2);
    s.set("concurrency", 8);
    s.handler.reply(|_| Reply::ok().after_ms(10));
    let processes = s.run_apart();
    s.produce(0..500);
    s.await_calls(100);
    processes[SERVICES.iter().position(|&name| name == service).unwrap()].kill();
    s.produce(500..1_000);
    s.run_only(service);
    s.await_drained();
    assert_eq!(s.status().done_total, 1_000);
    s
}

#[test]
fn what_was_acknowledged_above_the_commit_does_not_run_again() {
    let s = Scenario::new();
    let gate = s.handler.hold(|call| call.number() % 100 == 0);
    s.produce(0..500);
    let run = s.run();
    s.await_status("all but five done", |queue| queue.done_total == 495);
    s.until("five open calls", || s.handler.count(Call::is_open) == 5);
    run.kill();
    s.until("five hang-ups", || s.handler.count(Call::was_cancelled) == 5);

    gate.open();
    s.run_until_drained();
    s.handler.assert_each_succeeded_once(0..500);
    assert_eq!(s.handler.calls().len(), 505);
}

#[test]
fn staged_batches_are_resumed_and_not_read_again() {
    let s = Scenario::new();
    s.produce(0..500);
    stage(&s, 500).kill();
    let batches = s.redis.keys("offramp:{jobs}:batch:*");
    assert!(!batches.is_empty());

    s.produce(500..501);
    stage(&s, 501);
    let after = s.redis.keys("offramp:{jobs}:batch:*");
    assert!(batches.iter().all(|batch| after.contains(batch)), "{batches:?} became {after:?}");
    s.run_only("worker");
    s.await_drained();
    s.handler.assert_each_once(0..501);
}

#[test]
fn attempts_survive_a_killed_prioritizer() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 4).set("retry.backoff", "500ms").set("retry.max_backoff", "500ms");
    s.handler.reply(|_| Reply::status(500));
    s.produce(0..1);
    let [_, prioritizer, ..] = s.run_apart();
    s.await_calls(2);
    prioritizer.kill();
    s.run_only("prioritizer");
    s.await_drained();
    assert_eq!(s.handler.calls().iter().map(Call::attempt).collect::<Vec<_>>(), [1, 2, 3, 4]);
}

#[test]
fn a_redis_flushed_mid_stream_loses_nothing() {
    let s = Scenario::with_partitions(2);
    s.set("concurrency", 8);
    s.handler.reply(|_| Reply::ok().after_ms(10));
    s.produce(0..200);
    s.run_apart();
    s.await_drained();
    s.produce(200..1_000);
    s.await_calls(400);
    s.redis.flush();

    s.await_problem("state_lost");
    s.await_drained();
    s.handler.assert_none_lost(0..1_000);
    assert_eq!(s.handler.count(|call| call.number() < 200), 200, "they were committed");
}

#[test]
fn a_redis_flushed_while_idle_repeats_nothing() {
    let s = Scenario::new();
    s.produce(0..100);
    s.run();
    s.await_drained();
    s.redis.flush();
    s.produce(100..200);
    s.await_drained();
    s.handler.assert_each_once(0..200);
}

#[test]
fn a_message_keeps_its_id_when_redis_is_lost() {
    let s = Scenario::new();
    s.handler.hold(|_| true);
    s.produce(0..1);
    s.run();
    s.await_calls(1);
    s.redis.flush();
    let calls = s.await_calls(2);
    assert_eq!(calls[0].id(), calls[1].id());
}

#[test]
fn two_lost_workers_do_not_make_all_that_they_had_claimed_run_alone() {
    let s = Scenario::new();
    let gate = s.handler.hold(|_| true);
    s.produce_keyed(0..640, 32);
    s.run_without_workers();
    for round in 1..=2 {
        let worker = s.run_only("worker");
        s.await_calls(32 * round);
        worker.kill();
    }
    drop(gate);
    // Each key's first message is rightly suspected. Its sixth must run beside all the others.
    let gate = s.handler.hold(|call| call.number() / 32 == 5);
    s.run_only("worker");
    s.until("a call of each key at once", || s.handler.count(|call| call.number() / 32 == 5) == 32);
    let calls = s.handler.calls();
    let held = Vec::from_iter(calls.iter().filter(|call| call.number() / 32 == 5));
    assert!(held.iter().all(|call| call.is_open()));
    gate.open();
    s.await_drained();
    s.handler.assert_key_order();
}
