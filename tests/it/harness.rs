//! The harness itself: a fault that it failed to cause, or to see, would make other tests pass.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use offramp_tests::{
    Call, Commit, Exit, Handler, Kafka, Nats, Postgres, Process, Proxy, Record, Redis, is_alive,
    unique, wait,
};

#[test]
fn records_and_commits_come_back_from_kafka_unchanged() {
    let (kafka, topic) = (Kafka::shared(), unique("topic"));
    kafka.create_topic(&topic, 1, &[]);
    let odd = Record::default().key("").header(b"\xff", b"\0\xfe").null_header("n").header("n", "");
    let producer = kafka.producer(&[("transactional.id", &topic)]);
    producer.abort(&topic, [Record::numbered(0)]);
    producer.commit(&topic, [odd.clone().timestamp_ms(1_900)]);
    wait::until("both markers", || kafka.ends(&topic) == [4]);
    let expected = Record { offset: Some(2), ..odd.partition(0).timestamp_ms(1_900) };
    assert_eq!(kafka.read(&topic), [expected]);
    assert_eq!(kafka.read(&unique("missing")), []);

    let group = kafka.group(&unique("group"));
    assert_eq!(group.commit_of(&topic, 0), None);
    let commit = Commit { offset: 1, metadata: "mark".to_owned() };
    group.commit_with_metadata(&topic, 0, &commit);
    assert_eq!(group.commit_of(&topic, 0), Some(commit));
    assert_eq!(group.join(&topic).consume(1)[0].offset, Some(2));
    group.await_members(0);
}

#[test]
fn redis_restarts_from_its_snapshot() {
    let redis = Redis::new(&[]);
    redis.query::<()>(&["SET", "early", "1"]);
    redis.snapshot();
    redis.query::<()>(&["SET", "late", "1"]);
    redis.restart();
    assert_eq!(redis.keys("*"), ["early"]);
}

#[test]
fn postgres_keeps_its_rows_through_a_crash() {
    let postgres = Postgres::new(&[]);
    postgres.query("CREATE TABLE t AS SELECT 7 AS n");
    postgres.restart();
    assert_eq!(postgres.number("SELECT n FROM t"), 7);
}

#[test]
fn nats_greets_its_clients() {
    let nats = Nats::new(&[]);
    let mut greeting = [0; 4];
    TcpStream::connect(nats.address()).unwrap().read_exact(&mut greeting).unwrap();
    assert_eq!(&greeting, b"INFO");
}

#[test]
fn the_proxy_passes_requests_while_it_drops_replies() {
    let redis = Redis::new(&[]);
    let proxy = Proxy::to(redis.port());
    proxy.drop_replies();
    let mut client = TcpStream::connect(proxy.address()).unwrap();
    client.write_all(b"SET key 1\r\n").unwrap();
    wait::until("a dropped reply", || proxy.dropped() == 1);
    proxy.cut();
    assert_eq!(client.read(&mut [0; 16]).unwrap(), 0);
    assert_eq!(redis.keys("*"), ["key"]);
}

#[test]
fn a_process_takes_its_children_with_it() {
    let process = Process::spawn("sh", Command::new("sh").args(["-c", "sleep 60 & wait"]));
    let child = wait::some("a child", || process.children().pop());
    process.kill();
    assert_eq!(process.exit(), Some(Exit::Signal(9)));
    drop(process);
    wait::until("the child's end", || !is_alive(child));
}

#[test]
fn the_handler_notices_repeats_disorder_and_hang_ups() {
    let handler = Handler::default();
    let post = |offset: u8| {
        let url = handler.url();
        let mut stream = TcpStream::connect(url[7..].trim_end_matches('/')).unwrap();
        let head = "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 1\r\nOfframp-Key: k\r\n\
                    Offramp-Topic: t\r\nOfframp-Partition: 0";
        write!(stream, "{head}\r\nOfframp-Offset: {offset}\r\n\r\n{offset}").unwrap();
        stream
    };
    let fails = |check: &dyn Fn()| catch_unwind(AssertUnwindSafe(check)).is_err();

    handler.hold(|call| call.number() == 0);
    let held = post(0);
    wait::until("an open call", || handler.count(Call::is_open) == 1);
    handler.assert_key_order();
    let _next = post(1);
    wait::until("a success", || handler.count(Call::succeeded) == 1);
    assert!(fails(&|| handler.assert_key_order()));

    drop(held);
    wait::until("a hang-up", || handler.count(Call::was_cancelled) == 1);
    handler.assert_each_once(0..2);
    assert!(fails(&|| _ = handler.assert_none_lost(0..2)));
    let _repeat = post(1);
    wait::until("a repeat", || handler.count(Call::succeeded) == 2);
    assert!(fails(&|| handler.assert_each_once(0..2)));
}
