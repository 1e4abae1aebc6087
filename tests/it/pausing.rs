//! `offramp pause` and `offramp resume`.

use offramp_tests::{QUEUE, Record, Reply, Scenario, wait};
use serde_json::json;

use crate::common::{produce_bulky, seconds, stage};

#[test]
fn a_paused_queue_hands_out_nothing_even_after_a_restart() {
    let s = Scenario::new();
    for _ in 0..2 {
        s.offramp(&["pause", QUEUE]).assert_code(0);
    }
    s.produce(0..20);
    let run = s.run();
    s.await_status("20 waiting", |queue| queue.paused && queue.ready == 20 && queue.workers == 1);
    run.stop();
    s.run();
    assert!(s.await_problem("paused").remedy.contains("offramp resume"));
    s.offramp(&["resume", QUEUE, "--partition", "0"]).assert_code(1).assert_says(&["stays paused"]);
    wait::throughout(seconds(1), "no call", || s.handler.calls().is_empty());

    s.offramp(&["resume", QUEUE]).assert_code(0);
    s.await_drained();
    s.handler.assert_each_once(0..20);
    assert!(!s.status().paused);
}

#[test]
fn a_paused_partition_waits_in_order_while_the_others_run() {
    let s = Scenario::with_partitions(2);
    s.set("order", "partition");
    s.produce(0..100);
    stage(&s, 100);
    s.offramp(&["pause", QUEUE, "--partition", "7"]).assert_code(1).assert_says(&["does not read"]);
    s.offramp(&["pause", QUEUE, "--topic", "typo"]).assert_code(1).assert_says(&[&s.topic]);
    s.offramp(&["pause", QUEUE, "--partition", "1"]).assert_code(0);
    s.produce(100..200);
    s.run_only("worker");
    s.await_committed(0, 100);
    s.handler.assert_each_once((0..200).step_by(2));

    let status = s.await_status("nothing ready", |queue| queue.ready + queue.running == 0);
    assert_eq!((status.paused, status.parked, status.unread), (false, 50, Some(50)));
    assert_eq!(status.other["unread_paused"], 50);
    assert_eq!(status.problem("paused").unwrap().partition, Some(1));
    let address = format!("{}/1/3", s.topic);
    s.offramp(&["message", "show", QUEUE, &address]).assert_says(&["paused"]);

    s.offramp(&["resume", QUEUE, "--topic", &s.topic]).assert_code(0);
    s.await_drained();
    s.handler.assert_each_once(0..200);
    s.handler.assert_partition_order();
    s.await_no_problem("paused");
}

#[test]
fn a_paused_urgent_topic_neither_fills_the_budget_nor_holds_back_the_rest() {
    let s = Scenario::new();
    let other = s.add_topic(1);
    s.set("topics", json!([s.topic, other])).set("max_staged", "1MiB");
    s.set("priority.topics", json!({ &s.topic: "high" }));
    produce_bulky(&s, 0..500);
    s.send_to(&other, (500..600).map(Record::numbered));
    s.offramp(&["pause", QUEUE, "--topic", &s.topic]).assert_code(0);
    s.run();
    s.await_drained_by(&s.group, &other);
    s.handler.assert_each_once(500..600);
    let status = s.status();
    assert_eq!((status.staged_bytes + status.parked_bytes, status.unread), (0, Some(500)));

    s.offramp(&["resume", QUEUE]).assert_code(0);
    s.await_drained();
    s.handler.assert_each_once(0..600);
}

#[test]
fn pausing_and_resuming_under_load_loses_repeats_and_reorders_nothing() {
    let s = Scenario::with_partitions(2);
    s.set("order", "key").set("max_staged", "64KiB").set("concurrency", 8);
    s.handler
        .reply(|call| Reply::fail_if(call.number() % 50 == 0 && call.attempt() == 1).after_ms(5));
    s.run();
    for round in 0..6 {
        s.produce_keyed(round * 300..(round + 1) * 300, 20);
        s.await_successes(round as usize * 300 + 1);
        for verb in ["pause", "resume"] {
            s.offramp(&[verb, QUEUE, "--partition", &(round % 2).to_string()]).assert_code(0);
        }
    }
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..1_800);
    s.handler.assert_key_order();
}
