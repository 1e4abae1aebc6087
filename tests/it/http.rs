//! The contract of the `http` handler.

use std::sync::Mutex;
use std::time::SystemTime;

use offramp_tests::{Call, Handler, Record, Reply, Scenario};
use serde_json::json;

use crate::common::{epoch_ms, odd_records, seconds};

#[test]
fn a_request_carries_the_message() {
    let s = Scenario::with_partitions(2);
    s.set("handler.url", s.handler.url() + "send");
    let timestamp = epoch_ms(SystemTime::now()) - 5_000;
    let record = Record::new(r#"{"to":"zoë"}"#).key("user 1/ü").header("a", "1").header("b", "x y");
    s.send([Record::numbered(0).partition(1), record.partition(1).timestamp_ms(timestamp)]);
    s.run_until_drained();

    let calls = s.handler.calls();
    let call = calls.iter().find(|call| call.offset() == 1).unwrap();
    assert_eq!((call.method.as_str(), &*call.path), ("POST", "/send"));
    assert_eq!(call.text(), r#"{"to":"zoë"}"#);
    assert_eq!(call.header("content-type"), Some("application/json"));
    assert_eq!((call.topic(), call.partition()), (&*s.topic, 1));
    assert_eq!((call.attempt(), call.priority()), (1, "normal"));
    assert_eq!(call.header("offramp-timestamp"), Some(&*timestamp.to_string()));
    assert_eq!(call.key().unwrap(), "user 1/ü".as_bytes());
    assert_eq!(call.record_headers(), [("a".into(), "1".into()), ("b".into(), "x y".into())]);

    let is_url_safe = |c: char| c.is_ascii_alphanumeric() || "-._~".contains(c);
    assert!((1..=128).contains(&call.id().len()) && call.id().chars().all(is_url_safe));
    assert_ne!(calls[0].id(), calls[1].id());
}

#[test]
fn configured_headers_are_sent_with_their_secrets_filled_in() {
    let s = Scenario::new();
    s.set("handler.content_type", "text/plain");
    s.set("handler.headers", json!({ "Authorization": "Bearer ${TOKEN}", "X-Plain": "$${TOKEN}" }));
    s.produce(0..1);
    // Only the service that uses a setting needs its variables.
    s.run_without_workers();
    let worker = s.spawn(s.command("offramp-worker").env("TOKEN", "s3cret"));
    let call = s.await_call_of(0);
    assert_eq!(call.header("content-type"), Some("text/plain"));
    assert_eq!(call.header("authorization"), Some("Bearer s3cret"));
    assert_eq!(call.header("x-plain"), Some("${TOKEN}"));
    assert!(!worker.log().contains("s3cret"));
}

#[test]
fn null_empty_and_binary_stay_distinct() {
    let s = Scenario::new();
    s.send(odd_records());
    s.run_until_drained();

    let mut calls = s.handler.calls();
    calls.sort_by_key(Call::offset);
    let as_record = |call: &Call| {
        let is_null = call.header("offramp-tombstone") == Some("true");
        Record {
            key: call.key(),
            value: (!is_null).then(|| call.body.to_vec()),
            ..Record::default()
        }
    };
    assert_eq!(calls.iter().map(as_record).collect::<Vec<_>>(), odd_records());
}

#[test]
fn every_2xx_is_done_and_other_statuses_spend_an_attempt() {
    let s = Scenario::new();
    let elsewhere = Handler::default();
    let location = elsewhere.url();
    s.handler.reply(move |call| match call.attempt() {
        1 => Reply::status(call.number() as u16).header("Location", &location),
        _ => Reply::ok(),
    });
    let (done, failed) = ([200, 201, 202, 204], [301, 302, 307, 308, 400, 404, 422, 500, 502]);
    s.send(done.into_iter().chain(failed).map(Record::numbered));
    s.run_until_drained();
    s.handler.assert_each_once(done.into_iter().chain(failed).chain(failed));
    assert!(elsewhere.calls().is_empty(), "redirects are not followed");
}

#[test]
fn busy_spends_no_attempt() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 1);
    let statuses = Mutex::new(vec![429, 503, 429, 503]);
    s.handler.reply(move |_| Reply::status(statuses.lock().unwrap().pop().unwrap_or(200)));
    s.produce(0..1);
    s.run_until_drained();
    assert_eq!(s.handler.calls().iter().map(Call::attempt).collect::<Vec<_>>(), [1; 5]);
    s.handler.assert_each_succeeded_once(0..1);
}

#[test]
fn a_message_that_stays_busy_while_others_succeed_spends_attempts() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 2);
    s.handler.reply(|call| Reply::status(if call.number() == 0 { 503 } else { 200 }));
    s.run();
    let mut next = 0;
    s.until("the commit to pass the busy message", || {
        s.produce(next..next + 1);
        next += 1;
        s.committed(0) > Some(0)
    });
    let letters = s.dead_letters();
    assert_eq!(letters.iter().map(Record::number).collect::<Vec<_>>(), [0]);
    assert_eq!(letters[0].header_text("offramp-reason"), "exhausted");
}

#[test]
fn retry_after_is_obeyed_on_any_failure() {
    let s = Scenario::new();
    let fresh = Mutex::new(vec![429, 500]);
    s.handler.reply(move |call| {
        let mut fresh = fresh.lock().unwrap();
        let Some(index) = fresh.iter().position(|&n| n == call.number()) else {
            return Reply::ok();
        };
        Reply::status(fresh.remove(index) as u16).header("Retry-After", "2")
    });
    s.send([429, 500].map(Record::numbered));
    s.run_until_drained();
    for status in [429, 500] {
        let calls = s.handler.calls_of(status);
        assert!(calls[1].started - calls[0].started >= seconds(2), "after {status}");
    }
}

#[test]
fn a_call_that_times_out_is_cancelled_and_spends_an_attempt() {
    let s = Scenario::new();
    s.set("timeout", "1s");
    s.handler.hold(|call| call.attempt() == 1);
    s.produce(0..1);
    s.run_until_drained();
    let calls = s.handler.calls();
    assert_eq!(calls.iter().map(Call::attempt).collect::<Vec<_>>(), [1, 2]);
    assert!(calls[0].was_cancelled());
}

#[test]
fn a_connection_lost_after_sending_spends_an_attempt() {
    let s = Scenario::new();
    s.handler.hold(|_| true);
    s.produce(0..1);
    s.run();
    s.await_calls(1);
    s.handler.stop();
    s.handler.reply(|_| Reply::ok());
    s.handler.start();
    s.await_drained();
    assert_eq!(s.handler.calls().iter().map(Call::attempt).collect::<Vec<_>>(), [1, 2]);
}
