//! Settings that change while work is outstanding skip, repeat and stall nothing.

use offramp_tests::{Call, Record, Reply, Scenario};
use serde_json::{Value, json};

use crate::common::{BULKY, stage};

const BACKLOG: u64 = 1_500;

/// Leaves work staged, in Kafka and half done under the settings `old`, and finishes it under `new`.
fn change(key: &str, old: Value, new: Value) -> Scenario {
    let s = Scenario::with_partitions(2);
    s.set("max_staged", "1MiB").set("shutdown_timeout", "1s").set(key, old);
    let record = |n: u64| {
        let record = Record::numbered(n).key(format!("k{}", n % 40)).padded(BULKY);
        let level = |every| if n.is_multiple_of(every) { "high" } else { "low" };
        record.priority(level(50)).header("urgency", level(7))
    };
    s.send((0..BACKLOG).map(record));
    let before = s.run_without_workers();
    s.await_problem("staging_full");
    s.handler.reply(|_| Reply::ok().after_ms(100));
    let worker = s.run_only("worker");
    s.await_calls(50);
    worker.stop();
    before.stop();
    let status = s.status();
    assert!(status.unread > Some(0) || status.set_aside > 0);

    s.handler.reply(|_| Reply::ok());
    s.set(key, new);
    s.run();
    s.await_drained();
    s.await_no_problem("settings_differ");
    s.send((BACKLOG..BACKLOG + 200).map(record));
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..BACKLOG + 200);
    s
}

/// Checks the priorities of the messages that arrived after the change.
#[track_caller]
fn assert_later_priorities(s: &Scenario, level: impl Fn(u64) -> &'static str) {
    for call in s.handler.calls().iter().filter(|call| call.number() >= BACKLOG) {
        assert_eq!(call.priority(), level(call.number()), "message {}", call.number());
    }
}

#[test]
fn the_priority_rules_can_change() {
    let s = change("priority.header", json!("priority"), json!("urgency"));
    assert_later_priorities(&s, |n| if n % 7 == 0 { "high" } else { "low" });
}

#[test]
fn levels_can_be_added() {
    let s = change("priority", Value::Null, json!({ "header": "priority" }));
    assert_later_priorities(&s, |n| if n % 50 == 0 { "high" } else { "low" });
}

#[test]
fn levels_can_be_removed() {
    let s = change("priority", json!({ "header": "priority" }), Value::Null);
    assert_later_priorities(&s, |_| "normal");
}

#[test]
fn order_can_be_switched_on() {
    let s = change("order", json!("none"), json!("key"));
    s.handler.hold(|_| true);
    s.produce_keyed(5_000..5_010, 1);
    s.send([Record::numbered(5_010).key("other")]);
    s.await_call_of(5_010);
    s.await_call_of(5_000);
    assert_eq!(s.handler.count(Call::is_open), 2);
}

#[test]
fn order_can_be_switched_off() {
    let s = change("order", json!("key"), json!("none"));
    s.handler.hold(|_| true);
    s.produce_keyed(5_000..5_010, 1);
    s.until("ten calls of one key", || s.handler.count(Call::is_open) == 10);
}

#[test]
fn order_can_be_switched_on_while_look_ahead_has_split_the_cursors() {
    let s = Scenario::new();
    s.set("max_staged", "1MiB").set("priority.header", "priority").set("order", "none");
    let level = |n: u64| if n % 100 == 99 { "high" } else { "normal" };
    s.send((0..BACKLOG).map(|n| Record::numbered(n).key("k").priority(level(n)).padded(BULKY)));
    let before = s.run_without_workers();
    s.await_status("all urgent ones", |queue| queue.priority("high").ready == BACKLOG / 100);
    before.stop();

    s.set("order", "key");
    s.run_until_drained();
    s.handler.assert_each_once(0..BACKLOG);
}

#[test]
fn new_settings_wait_for_the_old_processes_to_go() {
    let s = Scenario::new();
    s.produce_keyed(0..100, 5);
    let old = stage(&s, 100);
    s.set("order", "key");
    s.run();
    assert!(s.await_problem("settings_differ").mentions("order"));
    s.await_drained();

    old.stop();
    s.await_no_problem("settings_differ");
    s.produce_keyed(100..200, 5);
    s.await_drained();
    s.handler.assert_each_once(0..200);
}
