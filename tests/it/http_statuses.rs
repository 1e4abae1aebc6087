//! The `http` handler's `busy_statuses`, `reject_statuses` and `done_statuses`.

use offramp_tests::{Call, Record, Reply, Scenario};
use serde_json::{Value, json};

use crate::common::{assert_letters, stage};

/// Answers with the status that the message holds, or the first message of a batch.
fn answer_as_told(s: &Scenario) {
    s.handler.reply(|call| {
        let body: Value = serde_json::from_slice(&call.body).unwrap();
        let status = body[0]["value"].as_str().map_or(body.to_string(), str::to_owned);
        Reply::status(status.parse().unwrap()).body("why")
    });
}

/// Three keys whose messages get 502 until the test says otherwise.
fn deploying(busy_statuses: Value) -> Scenario {
    let s = Scenario::new();
    s.set("order", "key").set("retry.max_attempts", 5).set("handler.busy_statuses", busy_statuses);
    s.handler.reply(|_| Reply::status(502));
    s.produce_keyed(0..3, 3);
    s.run();
    s
}

#[test]
fn messages_that_get_502_during_a_deploy_are_done_if_that_is_busy() {
    let s = deploying(json!([429, 502, 503]));
    s.until("more calls than three messages have attempts", || s.handler.count(|_| true) > 15);
    s.handler.reply(|_| Reply::ok());
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..3);
    assert_eq!(s.handler.count(|call| call.attempt() > 1), 0);
    assert!(s.dead_letters().is_empty());
}

#[test]
fn a_502_spends_attempts_by_default() {
    let s = deploying(Value::Null);
    s.await_problem("key_held");
    assert!(s.handler.count(|call| call.attempt() == 5) > 0);
}

#[test]
fn each_list_gives_its_outcome_and_a_written_one_replaces_the_default() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 2).set("handler.busy_statuses", json!([]));
    s.set("handler.reject_statuses", json!([204, 410])).set("handler.done_statuses", json!([404]));
    answer_as_told(&s);
    s.send(["200", "204", "404", "410", "429"].map(Record::new));
    s.run_until_drained();
    assert_letters(
        &s,
        &[
            ("204", "rejected", "HTTP 204"),
            ("410", "rejected", "why"),
            ("429", "exhausted", "HTTP 429"),
        ],
    );
    assert_eq!(s.handler.count(|_| true), 4 + 2);
}

#[test]
fn the_reject_header_outweighs_a_status_that_means_done() {
    let s = Scenario::new();
    s.set("handler.done_statuses", json!([422]));
    s.handler.reply(|_| Reply::reject());
    s.produce(0..1);
    s.run_until_drained();
    assert_letters(&s, &[("0", "rejected", "HTTP 422")]);
}

#[test]
fn a_listed_status_decides_every_message_of_a_batch() {
    let s = Scenario::new();
    s.set("handler.batch", 10).set("concurrency", 1).set("retry.max_attempts", 1);
    s.set("handler.reject_statuses", json!([207])).set("handler.done_statuses", json!([409]));
    s.set("handler.busy_statuses", json!([202]));
    answer_as_told(&s);
    for status in ["409", "207"] {
        s.send([status; 3].map(Record::new));
        s.run_until_drained();
    }
    assert_letters(&s, &[("207", "rejected", "HTTP 207"); 3]);

    s.send(["202"; 3].map(Record::new));
    stage(&s, 3);
    s.run_only("worker");
    s.until("a repeat", || s.handler.count(|call: &Call| call.status == Some(202)) > 3);
    assert_eq!(s.status().done_total, 3);
    s.handler.reply(|_| Reply::ok());
    let status = s.await_status("the busy ones done", |queue| queue.done_total == 6);
    assert_eq!(status.dead_total, 3);
}
