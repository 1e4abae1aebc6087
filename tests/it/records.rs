//! Records as other clients write them.

use offramp_tests::{Call, Record, Scenario};

use crate::common::odd_headers;

#[test]
fn every_compression_of_the_java_client_arrives() {
    let s = Scenario::new();
    let codecs = ["gzip", "snappy", "lz4", "zstd"];
    for (first, codec) in (0..).step_by(100).zip(codecs) {
        let lines: String = (first..first + 100).map(|n| format!("{n:<200}\n")).collect();
        let mut producer = s.kafka.tool("ConsoleProducer");
        producer.args(["--topic", &s.topic, "--compression-codec", codec]);
        s.spawn_with_input(&mut producer, lines.as_bytes()).wait().assert_code(0);
    }
    s.run_until_drained();
    s.handler.assert_each_once(0..400);
    assert_eq!(s.handler.count(|call| call.body.len() == 200), 400);
}

#[test]
fn headers_keep_their_order_and_bytes() {
    let s = Scenario::new();
    s.set("priority.header", "priority");
    s.send([odd_headers(0), Record::numbered(1)]);
    s.run_until_drained();
    let sent = odd_headers(0).headers.into_iter();
    let sent: Vec<_> = sent.map(|(name, value)| (name, value.unwrap_or_default())).collect();
    assert_eq!(s.handler.calls_of(0)[0].record_headers(), sent);
    assert_eq!(s.handler.calls_of(1)[0].record_headers(), []);
}

#[test]
fn a_record_larger_than_a_batch_arrives_whole() {
    let s = Scenario::new();
    let mut value = b"1 ".to_vec();
    value.extend((0..900_000).map(|_| fastrand::u8(..)));
    s.send([Record::numbered(0), Record::new(&value), Record::numbered(2)]);
    s.run_until_drained();
    s.handler.assert_each_once(0..3);
    assert!(s.handler.calls_of(1)[0].body == value);
}

#[test]
fn messages_without_a_key_do_not_queue_behind_each_other() {
    let s = Scenario::new();
    s.set("order", "key");
    let gate = s.handler.hold(|_| true);
    s.send((0..2).map(|n| Record::numbered(n).key("")));
    s.produce(2..12);
    s.run();
    s.until("eleven open calls", || s.handler.count(Call::is_open) == 11);
    assert!(s.handler.calls_of(1).is_empty(), "an empty key is a key");

    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..12);
}
