//! Priorities, delays and tenants are read from any part of a record, or counted as unreadable.

use std::time::SystemTime;

use offramp_tests::{QUEUE, Record, Scenario};
use serde_json::json;

use crate::common::{epoch_ms, seconds, stage};

/// The priority of each call, by offset.
fn priorities(s: &Scenario) -> Vec<String> {
    let mut calls = s.handler.calls();
    calls.sort_by_key(|call| call.offset());
    calls.iter().map(|call| call.priority().to_owned()).collect()
}

#[test]
fn a_priority_is_read_from_quoted_and_binary_headers_and_behind_a_registrys_bytes() {
    let s = Scenario::new();
    s.set("priority", json!({ "field": "key:/tier", "values": { "9": "high", "1": "low" } }));
    s.send([
        Record::numbered(0).header("priority", "\"high\""),
        Record::numbered(1).header("Priority", [9]),
        Record::numbered(2).header("priority", 1_i32.to_be_bytes()),
        Record::numbered(3).key(b"\0\0\0\0\x07{\"tier\": 9}"),
        Record::numbered(4).key(r#"{"tier": "LOW"}"#),
        Record::numbered(5).key(r#"{"tier": null}"#),
        Record::numbered(6),
    ]);
    s.run_until_drained();
    assert_eq!(priorities(&s), ["high", "high", "low", "high", "low", "normal", "normal"]);
    let unchanged = [(b"priority".to_vec(), b"\"high\"".to_vec())];
    assert_eq!(s.handler.calls_of(0)[0].record_headers(), unchanged);
    let status = s.status();
    assert_eq!((status.unknown_priority_total, status.unreadable_field_total), (0, 0));
    assert!(status.problem("unreadable_field").is_none());
}

#[test]
fn a_due_time_is_read_from_quoted_and_binary_headers() {
    let s = Scenario::new();
    let due = epoch_ms(SystemTime::now() + seconds(3_600));
    s.send([
        Record::numbered(0).header("offramp-at", due.to_be_bytes()),
        Record::numbered(1).header("offramp-delay", "\"1h\""),
        Record::numbered(2),
    ]);
    s.run();
    let status = s.await_status("two delayed", |queue| (queue.parked, queue.done_total) == (2, 1));
    assert_eq!(status.dead_total, 0);
    s.handler.assert_each_once([2]);
}

#[test]
fn an_unreadable_priority_is_named_and_counted_once_through_restarts_and_the_message_runs() {
    let s = Scenario::new();
    s.set("priority.field", "/tier");
    s.send([r#"{"tier": "high"}"#, "{}", r#"{"tier": ["hunter2"]}"#].map(Record::new));
    let first = stage(&s, 3);
    let problem = s.await_problem("unreadable_field");
    assert_eq!((problem.topic.as_ref(), problem.partition), (Some(&s.topic), Some(0)));
    assert_eq!((problem.offset, problem.severity.as_str()), (Some(2), "warning"));
    let setting = format!("queues.{QUEUE}.priority.field");
    let shown = s.offramp(&["status"]);
    shown.assert_says(&["/tier", "offset 2", "an array", &setting]);
    assert!(!shown.text().contains("hunter2"));

    first.kill();
    s.send([Record::new("{}").header("priority", b"\xff\xfe\xfd")]);
    s.run_until_drained();
    assert_eq!(priorities(&s), ["high", "normal", "normal", "normal"]);
    assert_eq!(s.status().unreadable_field_total, 2);
    let problem = s.await_problem("unreadable_field");
    assert!(problem.mentions("priority.header") && problem.mentions("UTF-8"), "{problem:?}");
}

#[test]
fn an_unreadable_tenant_is_counted_once_although_its_record_is_read_again() {
    let s = Scenario::new();
    s.set("tenant.field", "/org").set("priority.header", "priority").set("max_staged", "1MiB");
    s.set("handler", json!({ "type": "noop" }));
    let record = |number: u64| match number % 3 {
        0 => Record::new(r#"{"org": "acme"}"#),
        1 => Record::new("{}"),
        _ => Record::numbered(number),
    };
    s.send((0..3_000).map(|number| record(number).padded(1_000)));
    s.run_without_workers();
    s.await_status("most of them set aside", |queue| queue.set_aside > 2_000);
    s.run_only("worker");
    let status = s.await_status("many of those fetched", |queue| queue.done_total > 1_200);
    assert_eq!(status.unreadable_field_total, 1_000);
    let problem = s.await_problem("unreadable_field");
    assert_eq!(problem.offset.map(|offset| offset % 3), Some(2));
    assert!(problem.mentions("not JSON") && problem.mentions("tenant.field"), "{problem:?}");
}

#[test]
fn processes_that_disagree_on_the_tenants_field_are_reported() {
    let s = Scenario::new();
    s.run_only("committer");
    s.await_drained();
    s.set("tenant.field", "header:X-Org").run_only("worker");
    let problem = s.await_problem("settings_differ");
    assert!(problem.mentions("tenant.field") && problem.mentions("header:X-Org"), "{problem:?}");
}
