//! The settings that shape the `http` handler's request: its method, URL and headers.

use cloudevents::binding::http::to_event;
use cloudevents::{AttributesReader, Data};
use offramp_tests::{Call, Record, Reply, Scenario};
use serde_json::{Value, json};

use crate::common::{assert_letters, stage};

fn at(s: &Scenario, rest: &str) -> String {
    format!("{}{rest}", s.handler.url().trim_end_matches('/'))
}

fn in_order(s: &Scenario) -> Vec<Call> {
    let mut calls = s.handler.calls();
    calls.sort_by_key(Call::offset);
    calls
}

fn request_lines(s: &Scenario) -> Vec<String> {
    let line = |call: Call| {
        let query = call.query.map(|query| format!("?{query}")).unwrap_or_default();
        format!("{} {}{query}", call.method, call.path)
    };
    in_order(s).into_iter().map(line).collect()
}

#[test]
fn a_field_stays_in_its_place_and_one_that_would_not_rejects_the_message() {
    let s = Scenario::new();
    s.set("handler.url", at(&s, "/items/{key}/doc?v={/v}")).set("handler.method", "put");
    let long = "k".repeat(70_000);
    let keys = ["a/b?c#d é", "%2e%2e", "..", "", &long];
    s.send(keys.map(|key| Record::new(r#"{"v":"1&w=2"}"#).key(key)));
    s.send([Record::new("{}").key("a"), Record::new(r#"{"v":1}"#), Record::default().key("a")]);
    s.run_until_drained();
    assert_eq!(
        request_lines(&s),
        [
            "PUT /items/a%2Fb%3Fc%23d%20%C3%A9/doc?v=1%26w%3D2",
            "PUT /items/%252e%252e/doc?v=1%26w%3D2"
        ]
    );
    let rejected = |value, error| (value, "rejected", error);
    assert_letters(
        &s,
        &[
            rejected(r#"{"v":"1&w=2"}"#, "another path"),
            rejected(r#"{"v":"1&w=2"}"#, "key is empty"),
            rejected(r#"{"v":"1&w=2"}"#, "longer than"),
            rejected("{}", "the value has no /v"),
            rejected(r#"{"v":1}"#, "the record has no key"),
            rejected("", "set on_tombstone"),
        ],
    );
}

#[test]
fn a_tombstone_has_its_own_request_and_statuses_but_the_same_login() {
    let s = Scenario::new();
    s.set("handler.url", at(&s, "/{/id}").replace("://", "://me:secret@"));
    s.set("handler.reject_statuses", json!([404]));
    let instead = json!({ "method": "DELETE", "url": at(&s, "/{key}"), "done_statuses": [404] });
    s.set("handler.on_tombstone", instead);
    s.handler.reply(|_| Reply::status(404));
    s.send([Record::new(r#"{"id":1}"#).key("a"), Record::default().key("b")]);
    s.run_until_drained();
    assert_eq!(request_lines(&s), ["POST /1", "DELETE /b"]);
    assert_letters(&s, &[(r#"{"id":1}"#, "rejected", "HTTP 404")]);
    let delete = &in_order(&s)[1];
    assert_eq!(delete.header("authorization"), Some("Basic bWU6c2VjcmV0"));
    assert_eq!(delete.header("content-type"), None);
}

#[test]
fn check_refuses_a_tombstones_url_that_cannot_work() {
    let s = Scenario::new();
    for (url, error) in
        [(at(&s, "/{/id}"), "has no value"), ("http://127.0.0.2/".into(), "host and port")]
    {
        s.set("handler.on_tombstone", json!({ "url": url }));
        s.offramp(&["check", "--offline"]).assert_code(2).assert_says(&[error]);
    }
}

#[test]
fn skipped_tombstones_and_unlisted_headers_are_left_out_of_batches() {
    let s = Scenario::new();
    s.set("handler.on_tombstone", "skip").set("handler.batch", 10).set("concurrency", 1);
    s.set("handler.record_headers", json!(["A"]));
    let record =
        |number| if number % 3 == 0 { Record::default() } else { Record::numbered(number) };
    s.send((0..30).map(|number| record(number).header("a", "1").header("b", "2")));
    stage(&s, 30);
    s.run_only("worker");
    s.await_drained();
    assert!(s.handler.calls().len() < 8, "a tombstone ends a batch");
    let parse = |call: Call| serde_json::from_slice::<Vec<Value>>(&call.body).unwrap();
    let sent = Vec::from_iter(s.handler.calls().into_iter().flat_map(parse));
    let mut offsets = Vec::from_iter(sent.iter().map(|of| of["offset"].as_u64().unwrap()));
    offsets.sort_unstable();
    assert_eq!(offsets, Vec::from_iter((0..30).filter(|number| number % 3 != 0)));
    assert!(sent.iter().all(|of| of["headers"] == json!([{ "name": "a", "value": "1" }])));
}

#[test]
fn a_stack_trace_in_a_header_is_named_and_can_be_left_out() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 1);
    s.handler.reply(|call| {
        let bytes: usize = call.headers.values().map(|value| value.len()).sum();
        Reply::status(if bytes > 8 << 10 { 431 } else { 200 })
    });
    let record = |number| {
        Record::numbered(number).header("Org", "acme").header("trace", "at a.B\n".repeat(2_000))
    };
    s.send([record(0)]);
    s.run_until_drained();
    for (number, listed) in [(1, json!(["org"])), (2, json!([]))] {
        s.set("handler.record_headers", listed).send([record(number)]);
        s.run_until_drained();
    }
    assert_letters(&s, &[("0", "exhausted", "record_headers")]);
    let calls = in_order(&s);
    assert_eq!([1, 2].map(|at| calls[at].header("offramp-headers")), [Some("Org=acme"), None]);
}

#[test]
fn the_sdk_reads_cloudevents_in_both_modes() {
    let s = Scenario::new();
    s.set("handler.cloudevents", true).set("handler.record_headers", json!([]));
    let attributes = [
        ("specversion", "1.0"),
        ("id", "7"),
        ("type", "order.paid"),
        ("source", "/shop"),
        ("time", "2026-01-31T12:00:00Z"),
        ("region", "eu"),
    ];
    let binary = |data: &[u8]| {
        let add = |record: Record, (name, value)| record.header(format!("ce_{name}"), value);
        attributes.into_iter().fold(Record::new(data), add)
    };
    let mut structured = Value::from_iter(attributes);
    structured["datacontenttype"] = json!("application/json");
    structured["data"] = json!({ "cents": 5 });
    s.send([
        binary(br#"{"cents":5}"#).header("content-type", "application/json"),
        Record::new(structured.to_string())
            .header("content-type", "application/cloudevents+json; charset=UTF-8"),
        binary(b"\xff").header("ce_subject", "é \"50%\"\n"),
        Record::new("plain").header("ce_type", "stray"),
        binary(b"bad").header("ce_a b", ""),
    ]);
    s.run_until_drained();

    let calls = in_order(&s);
    let events = [0, 1, 2].map(|at| to_event(&calls[at].headers, calls[at].body.to_vec()).unwrap());
    for event in &events {
        assert_eq!((event.id(), event.ty(), event.source().as_str()), ("7", "order.paid", "/shop"));
        assert_eq!(event.time().map(|time| time.timestamp()), Some(1_769_860_800));
        assert_eq!(event.extension("region").map(ToString::to_string).as_deref(), Some("eu"));
    }
    for event in &events[..2] {
        assert_eq!(event.datacontenttype(), Some("application/json"));
        assert_eq!(Value::try_from(event.data().cloned().unwrap()).unwrap(), json!({ "cents": 5 }));
    }
    assert_eq!(
        (events[2].datacontenttype(), events[2].data()),
        (None, Some(&Data::Binary(vec![0xff])))
    );
    assert_eq!(calls[2].header("ce-subject"), Some("%C3%A9%20%2250%25%22%0A"));
    assert_eq!(
        (calls[3].header("content-type"), calls[3].header("ce-type")),
        (Some("application/json"), None)
    );
    assert_letters(&s, &[("bad", "rejected", "HTTP cannot carry")]);
}

#[test]
fn messages_that_need_no_request_do_not_hide_that_the_server_is_down() {
    for (tenant, problem) in
        [(Value::Null, "handler_down"), (json!({ "field": "topic" }), "tenant_failing")]
    {
        let s = Scenario::new();
        s.set("handler.on_tombstone", "skip").set("handler.url", at(&s, "/{key}"));
        s.set("tenant", tenant).set("retry.max_attempts", 1).set("concurrency", 2);
        s.handler.reply(|_| Reply::status(500).after_ms(5));
        s.send((0..3_000).map(|number| match number % 6 {
            0 => Record::default(),
            3 => Record::numbered(number),
            _ => Record::numbered(number).key("k"),
        }));
        s.run();
        s.await_problem(problem);
        s.handler.reply(|_| Reply::ok());
        s.await_drained();
        let failed = s.handler.count(|call| !call.succeeded());
        assert!(failed < 500, "{failed} of 2,000 messages have spent their attempt");
    }
}
