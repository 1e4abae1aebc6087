//! The contract of the `http` handler with `batch`, and its examples.

use std::collections::BTreeSet;
use std::net::TcpStream;

use offramp_tests::{Call, Record, Reply, Scenario, command, free_port, repository};
use serde_json::{Value, json};

use crate::common::{
    all_odd_records, assert_emails_sent, assert_letters, record_of, send_emails, stage,
};

fn messages(call: &Call) -> Vec<Value> {
    serde_json::from_slice(&call.body).unwrap()
}

fn all_messages(s: &Scenario) -> Vec<Value> {
    s.handler.calls().iter().flat_map(messages).collect()
}

#[test]
fn an_empty_response_finishes_a_batch_whose_bytes_survive() {
    let s = Scenario::new();
    s.set("handler.batch", 4).set("handler.headers.authorization", "Bearer t");
    let records = all_odd_records();
    s.send(records.clone());
    stage(&s, records.len() as u64);
    s.run_only("worker");
    s.await_drained();

    let mut all = all_messages(&s);
    all.sort_by_key(|message| message["offset"].as_u64());
    assert_eq!(Vec::from_iter(all.iter().map(record_of)), records);
    let calls = s.handler.calls();
    assert_eq!(calls.iter().map(|call| messages(call).len()).max(), Some(4));
    assert_eq!(calls[0].header("content-type"), Some("application/json"));
    assert_eq!(calls[0].header("authorization"), Some("Bearer t"));
}

#[test]
fn replies_decide_each_message_and_the_unnamed_are_retried() {
    let s = Scenario::new();
    s.set("handler.batch", 10).set("retry.max_attempts", 2);
    s.handler.reply(|call| {
        let mut replies = vec![json!(7), json!({ "id": "other", "outcome": "done" })];
        for message in messages(call).iter().rev() {
            let reply =
                |outcome| json!({ "id": message["id"], "outcome": outcome, "error": "full" });
            match message["value"].as_str().unwrap() {
                "unnamed" => {}
                "both" => replies.extend(["done", "reject", "done"].map(reply)),
                outcome => replies.push(reply(outcome)),
            }
        }
        Reply::ok().body(json!(replies).to_string())
    });
    s.send(["done", "retry", "reject", "unnamed", "both"].map(Record::new));
    s.run_until_drained();
    assert_letters(
        &s,
        &[
            ("retry", "exhausted", "full"),
            ("reject", "rejected", "full"),
            ("unnamed", "exhausted", "no reply"),
            ("both", "rejected", "full"),
        ],
    );
    assert_eq!(all_messages(&s).len(), 1 + 2 + 1 + 2 + 1);
}

#[test]
fn a_failed_unreadable_or_oversized_response_fails_the_whole_batch() {
    let s = Scenario::new();
    s.set("handler.batch", 10).set("retry.max_attempts", 1);
    s.run();
    let responses = [
        (Reply::status(500).body("broken"), "exhausted", "HTTP 500: broken"),
        (Reply::reject(), "rejected", "HTTP 422"),
        (Reply::ok().body("[{"), "exhausted", "cut short, and must be a JSON array of replies"),
        (Reply::ok().body(" ".repeat((16 << 20) + 1)), "exhausted", "larger than 16 MiB"),
    ];
    let mut letters = Vec::new();
    for (reply, reason, error) in responses {
        s.handler.reply(move |_| reply.clone());
        s.send(["a", "b"].map(Record::new));
        s.await_drained();
        letters.extend([("a", reason, error), ("b", reason, error)]);
    }
    assert_letters(&s, &letters);
}

#[test]
fn under_order_no_batch_has_two_messages_of_a_key() {
    let s = Scenario::new();
    s.set("handler.batch", 50).set("order", "key");
    s.produce_keyed(0..200, 10);
    s.run_until_drained();
    let mut last = [None; 10];
    for batch in s.handler.calls().iter().map(messages) {
        let keys: BTreeSet<_> = batch.iter().map(|message| message["key"].as_str()).collect();
        assert_eq!(keys.len(), batch.len());
        for offset in batch.iter().map(|message| message["offset"].as_u64().unwrap()) {
            assert_eq!(last[offset as usize % 10].replace(offset), offset.checked_sub(10));
        }
    }
    assert_eq!(all_messages(&s).len(), 200);
    assert!(s.handler.calls().len() < 200, "nothing was batched");
}

#[test]
fn the_python_and_node_examples_work() {
    for (program, file) in [("python3", "python/http_batch.py"), ("node", "node/http-batch.mjs")] {
        let (s, port) = (Scenario::new(), free_port());
        let example = repository().join("examples").join(file);
        let server = s.spawn(command(program).arg(example).env("PORT", port.to_string()));
        s.until("the server", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        s.set("handler.url", format!("http://127.0.0.1:{port}/")).set("handler.batch", 100);
        send_emails(&s);
        s.run_until_drained();
        assert_emails_sent(&s, &server.log());
    }
}

#[test]
fn a_plain_success_finishes_a_batch() {
    let s = Scenario::new();
    s.set("handler.batch", 10);
    s.run();
    for (round, body) in (0..).zip(["OK", r#"{"status":"ok"}"#, "null"]) {
        s.handler.reply(move |_| Reply::ok().body(body));
        s.produce(round * 10..round * 10 + 10);
        s.await_drained();
    }
    assert_eq!((all_messages(&s).len(), s.dead_letters().len()), (30, 0));
}

#[test]
fn batches_shrink_until_the_server_takes_them() {
    let s = Scenario::new();
    s.set("handler.batch", 100).set("retry.max_attempts", 2);
    s.handler.reply(|call| Reply::status(if call.body.len() > 100_000 { 413 } else { 200 }));
    let size = |number| if number == 700 { 200_000 } else { 2_000 };
    s.send((0..2001).map(|number| Record::numbered(number).padded(size(number))));
    s.run_until_drained().assert_says(&["2,000 done, 1 dead letter"]);
    assert_eq!(s.dead_letters()[0].number(), 700);
    let taken = s.handler.calls().into_iter().filter(Call::succeeded);
    let sizes = Vec::from_iter(taken.map(|call| messages(&call).len()));
    assert!(sizes.iter().sum::<usize>() == 2000 && sizes.len() < 1000, "{sizes:?}");
}
