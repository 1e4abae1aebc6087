//! How work is shared among workers, and what happens when one is lost.

use offramp_tests::{Call, Record, Scenario, free_port, wait};
use serde_json::json;

use crate::common::{seconds, stage};

#[test]
fn one_partition_feeds_three_workers_at_once() {
    let s = Scenario::new();
    s.set("concurrency", 2);
    let gate = s.handler.hold(|_| true);
    s.produce(0..100);
    s.run_without_workers();
    for path in ["a", "b", "c"] {
        s.set("handler.url", s.handler.url() + path);
        s.run_only("worker");
        s.until("two calls", || s.handler.count(|call| call.path[1..] == *path) == 2);
    }
    s.await_status("three workers", |queue| queue.workers == 3);
    assert_eq!(s.handler.count(Call::is_open), 6);

    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..100);
}

#[test]
fn a_call_that_lasts_many_leases_runs_once() {
    let s = Scenario::new();
    let gate = s.handler.hold(|_| true);
    s.produce(0..1);
    s.run();
    s.run_only("worker");
    s.await_calls(1);
    wait::throughout(seconds(8), "the first call is open", || s.handler.calls()[0].is_open());
    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..1);
}

#[test]
fn a_frozen_workers_messages_go_to_another_and_it_gives_them_up() {
    let s = Scenario::new();
    s.handler.hold(|_| true);
    s.produce(0..5);
    let [_, _, sleeper, _] = s.run_apart();
    s.await_calls(5);
    sleeper.freeze();

    s.handler.hold(|_| false);
    let successor = s.run_only("worker");
    s.await_drained();
    sleeper.thaw();
    s.until("five hang-ups", || s.handler.count(Call::was_cancelled) == 5);

    successor.stop();
    s.produce(5..10);
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..10);
    assert_eq!(s.status().done_total, 10);
}

#[test]
fn a_message_that_kills_its_worker_becomes_a_dead_letter_and_its_neighbours_finish() {
    let s = Scenario::new();
    s.set("concurrency", 8).set("retry.max_attempts", 1);
    s.exec(r#"n=$(cat); case $n in 50 | 150) kill -9 "$PPID" ;; *) echo "$n" >>done ;; esac"#);
    s.produce(0..200);
    s.run_without_workers();
    let mut worker = s.run_only("worker");
    s.until("the commit to reach the end", || {
        if !worker.is_running() {
            worker = s.run_only("worker");
        }
        s.committed(0) == Some(200)
    });

    let mut letters = s.dead_letters();
    letters.sort_by_key(Record::number);
    assert_eq!(letters.iter().map(Record::number).collect::<Vec<_>>(), [50, 150]);
    assert!(letters.iter().all(|letter| letter.header_text("offramp-reason") == "crashed"));
    let done = s.lines("done");
    let undone: Vec<_> = (0..200).filter(|n| !done.contains(&n.to_string())).collect();
    assert_eq!(undone, [50, 150]);
}

#[test]
fn a_worker_needs_only_redis() {
    let s = Scenario::new();
    s.produce(0..20);
    stage(&s, 20);
    s.config.set("kafka.brokers", format!("127.0.0.1:{}", free_port()));
    s.run_only("worker");
    s.await_drained();
    s.handler.assert_each_once(0..20);
}

#[test]
fn the_noop_handler_fails_the_offsets_that_it_is_told_to() {
    let s = Scenario::new();
    s.set("handler", json!({ "type": "noop", "latency": "1ms", "fail_every": 100 }));
    s.set("retry.max_attempts", 2);
    s.produce(0..250);
    s.run_until_drained();
    let mut dead: Vec<_> = s.dead_letters().iter().map(Record::number).collect();
    dead.sort_unstable();
    assert_eq!(dead, [0, 100, 200]);
    let status = s.status();
    assert_eq!((status.done_total, status.dead_total), (247, 3));
}
