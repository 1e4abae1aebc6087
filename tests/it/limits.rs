//! Records at and past the stated limits.

use offramp_tests::{QUEUE, Record, Reply, Scenario};

use crate::common::{MIB, stage};

const LIMIT: usize = 64 * MIB as usize;

fn send_packed(s: &Scenario, records: impl IntoIterator<Item = Record>) {
    let properties = [("compression.type", "zstd"), ("message.max.bytes", "200000000")];
    s.kafka.producer(&properties).send(&s.topic, records);
}

#[test]
fn a_record_at_the_limit_runs_and_its_dead_letter_is_whole() {
    let s = Scenario::new();
    s.exec("wc -c >>sizes; exit 65").set("max_staged", "1MiB").set("lease", "15s");
    send_packed(&s, [Record::numbered(0).padded(LIMIT)]);
    s.run_until_drained();
    assert_eq!(s.lines("sizes"), [LIMIT.to_string()]);
    let letter = s.dead_letters().remove(0);
    assert_eq!(letter.header_text("offramp-reason"), "rejected");
    assert!(letter.value == Record::numbered(0).padded(LIMIT).value);
    s.kafka.delete_topic(&s.dead_letter_topic());
}

#[test]
fn a_larger_record_is_a_dead_letter_without_its_value_and_never_runs() {
    let s = Scenario::new();
    s.set("order", "key").set("lease", "15s");
    // The second unpacks to more than librdkafka takes by default.
    let large = |number, bytes| Record::numbered(number).padded(bytes).key("k").header("a", "b");
    send_packed(&s, [large(0, LIMIT), large(1, 101_000_000), Record::numbered(2).key("k")]);
    s.run();
    assert!(s.await_problem("key_held").mentions("64 MiB"));
    let address = |offset: i64| format!("{}/0/{offset}", s.topic);
    s.offramp(&["message", "retry", QUEUE, &address(0)]).assert_code(1).assert_says(&["given up"]);
    for offset in [0, 1] {
        s.await_problem_where("key_held", |problem| problem.offset == Some(offset));
        s.offramp(&["message", "dead-letter", QUEUE, &address(offset)]).assert_code(0);
    }
    s.await_drained();
    let letter = s.dead_letters().remove(1);
    assert_eq!((letter.key.as_deref(), letter.value.as_deref()), (Some(&b"k"[..]), None));
    assert_eq!(
        ["a", "offramp-reason", "offramp-offset", "offramp-omitted"]
            .map(|name| letter.header_text(name)),
        ["b", "invalid", "1", "101000011"]
    );

    s.offramp(&["dead", "redrive", QUEUE, "--all", "--include-superseded"]).assert_code(0);
    assert!(s.await_problem("key_held").mentions("64 MiB"));
    s.handler.assert_each_once([2]);
}

#[test]
fn json_of_any_depth_gets_its_priority() {
    let s = Scenario::new();
    s.set("priority.field", "/tier");
    let (down, up) = ("[".repeat(200_000), "]".repeat(200_000));
    s.send([Record::new(format!(r#"{{"deep":{down}{up},"tier":"high"}}"#)), Record::new(down)]);
    stage(&s, 2);
    let status = s.status();
    assert_eq!((status.priority("high").ready, status.priority("normal").ready), (1, 1));
}

#[test]
fn a_response_past_the_limit_still_counts_by_its_status() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 1);
    s.handler.reply(|call| Reply::fail_if(call.number() == 1).body("x".repeat(4 * MIB as usize)));
    s.produce(0..3);
    s.run_until_drained();
    s.handler.assert_each_once(0..3);
    let [letter] = &s.dead_letters()[..] else { panic!("not one letter") };
    assert!(letter.number() == 1 && letter.header_text("offramp-error").len() <= 1024);
}

#[test]
fn a_key_that_no_variable_can_hold_is_rejected_and_stops_nothing() {
    let s = Scenario::new();
    s.exec("cat >>done; echo >>done");
    s.send([Record::numbered(0).key("k".repeat(200_000)), Record::numbered(1)]);
    s.run_until_drained();
    assert_eq!(s.lines("done"), ["1"]);
    let [letter] = &s.dead_letters()[..] else { panic!("not one letter") };
    assert_eq!((letter.number(), letter.header_text("offramp-reason")), (0, "rejected".into()));
}

/// The records take 900 KB each, and a thousandth of that in Kafka.
fn assert_unpacking_is_bounded(codec: &str, records: u64) {
    let s = Scenario::new();
    s.set("handler", serde_json::json!({ "type": "noop" }))
        .set("max_staged", "32MiB")
        .set("lease", "15s");
    let producer =
        s.kafka.producer(&[("compression.type", codec), ("queue.buffering.max.kbytes", "32768")]);
    producer.send(&s.topic, (0..records).map(|number| Record::numbered(number).padded(900_000)));
    let offramp = s.run();
    s.await_drained();
    assert_eq!(s.status().done_total, records);
    let peak = offramp.peak_memory_bytes().unwrap();
    assert!(peak < 500 << 20, "{codec}: {} MiB", peak >> 20);
}

#[test]
fn memory_is_bounded_in_unpacked_bytes() {
    assert_unpacking_is_bounded("zstd", 1000);
}

#[test]
#[ignore = "it packs and unpacks gigabytes"]
fn memory_is_bounded_under_every_codec() {
    for codec in ["zstd", "gzip", "lz4", "snappy"] {
        assert_unpacking_is_bounded(codec, 2000);
    }
}
