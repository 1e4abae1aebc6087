//! The Rust API, through the examples of `offramp-worker` as real processes.

use std::io::{Read, Write};
use std::net::TcpStream;

use offramp_tests::{Output, Process, QUEUE, Record, Scenario, free_port, wait};
use serde_json::{Value, json};

use crate::common::{all_odd_records, assert_letters, seconds, stage};

const WAYS: [&str; 3] = ["run", "batches", "consumer"];

fn scenario(partitions: i32) -> Scenario {
    let s = Scenario::with_partitions(partitions);
    s.set("handler", json!({ "type": "rust" }));
    s
}

/// It is not the scenario's own process, since it may panic.
fn example(s: &Scenario, name: &str, arguments: &[&str]) -> Process {
    Process::spawn(name, s.command(&format!("examples/{name}")).arg(QUEUE).args(arguments))
}

fn control(s: &Scenario, arguments: &[&str]) -> Output {
    example(s, "control", arguments).wait()
}

/// What `mischief` has been called with.
fn calls(worker: &Process) -> Vec<Value> {
    worker.stdout().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn attempts_of(worker: &Process, offset: u64) -> Vec<u64> {
    let own = calls(worker).into_iter().filter(|call| call["offset"] == offset);
    own.map(|call| call["attempt"].as_u64().unwrap()).collect()
}

fn release(s: &Scenario) {
    std::fs::write(s.dir.join("release"), "").unwrap();
}

#[test]
fn a_function_gets_decoded_values_beside_interceptors_events_metrics_and_a_seek() {
    let (s, address) = (scenario(1), format!("127.0.0.1:{}", free_port()));
    s.run();
    let worker = example(&s, "emails", &[&address]);
    let event = |name: &str, position: i64| {
        let topic = &s.topic;
        worker.await_log(&format!(
            "{name} {{ topic: {topic:?}, partition: 0, position: {position} }}"
        ));
    };
    event("Opened", 0);
    s.send([r#"{"to":"ada@example.com"}"#, r#"{"to":"ada"}"#, "{}"].map(Record::new));
    s.send([Record::default()]);
    event("Committed", 4);
    assert_eq!(s.committed(0), Some(4));
    assert_letters(
        &s,
        &[
            (r#"{"to":"ada"}"#, "rejected", "ada is not an address"),
            ("{}", "rejected", "cannot decode the value: missing field `to`"),
            ("", "rejected", "the value is null"),
        ],
    );
    worker.await_log("audit offset=0 ok=true");
    worker.await_log("audit offset=2 ok=false");

    let (mut stream, mut metrics) = (TcpStream::connect(&address).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut metrics).unwrap();
    let rejects = r#"offramp_attempts_total{outcome="reject",priority="normal",queue="jobs"} 3"#;
    assert!(metrics.contains(rejects), "{metrics}");

    control(&s, &["pause"]).assert_code(0);
    control(&s, &["earliest"]).assert_code(0);
    event("Sought", 0);
    control(&s, &["resume"]).assert_code(0);
    s.until("the replay", || worker.stdout().lines().count() == 2);
    worker.stop();
    let sent = worker.stdout();
    assert_eq!(sent.lines().next(), sent.lines().last(), "the id is the same after a seek");
}

#[test]
fn every_way_of_handling_keeps_odd_bytes_and_obeys_each_outcome() {
    for way in WAYS {
        let s = scenario(1);
        s.set("retry.max_attempts", 2);
        let odd = all_odd_records();
        s.send(["fail", "forbidden", "reject"].map(Record::new));
        s.send(odd.clone());
        s.send([Record::new("later")]);
        s.run();
        let worker = example(&s, "mischief", &[way]);
        s.await_committed(0, 3 + odd.len() as i64);
        s.await_status("one parked", |queue| queue.parked == 1);
        worker.stop();

        let letters = [
            ("fail", "exhausted", "told to fail"),
            ("forbidden", "rejected", "not allowed"),
            ("reject", "rejected", "told to reject"),
        ];
        assert_letters(&s, &letters);
        let attempts = [0, 1, 2, 3 + odd.len() as u64].map(|offset| attempts_of(&worker, offset));
        assert_eq!(attempts, [vec![1, 2], vec![], vec![1], vec![1]], "{way}");
        assert!(worker.log().contains(r#"after 2: Err("told to reject")"#), "{way}");
        let log = worker.log();
        assert!(!log.contains("after 1:") && log.contains("audit 1: false"), "{way}");
        assert!(log.find("after 3: Ok").unwrap() < log.find("audit 3: true").unwrap(), "{way}");
        for (offset, Record { key, value, headers, .. }) in (3..).zip(odd) {
            let expected = json!({"offset": offset, "attempt": 1, "key": key, "value": value, "headers": headers});
            let seen = calls(&worker).into_iter().filter(|call| call["offset"] == offset);
            assert_eq!(Vec::from_iter(seen), [expected], "{way}");
        }
    }
}

#[test]
fn a_panic_or_a_dropped_job_fails_only_its_message() {
    for (way, value, error) in [
        ("run", "panic", "panicked: told to panic"),
        ("consumer", "drop", "dropped without an acknowledgement"),
        // Alone in its batch, since a panic fails the whole call.
        ("batches", "panic", "panicked: told to panic"),
    ] {
        let s = scenario(1);
        s.set("retry.max_attempts", 2).set("concurrency", 2);
        s.send([Record::new(value)]);
        s.run();
        let worker = example(&s, "mischief", &[way]);
        if way == "batches" {
            s.await_drained();
        }
        s.produce(1..20);
        s.await_drained();
        worker.stop();
        assert_letters(&s, &[(value, "exhausted", error)]);
        assert_eq!(calls(&worker).len(), 2 + 19, "{way}");
    }
}

#[test]
fn a_handler_that_hogs_the_only_thread_for_many_leases_runs_once() {
    let s = scenario(1);
    s.send([Record::new("hog")]);
    s.run();
    let hog = example(&s, "mischief", &["run"]);
    s.until("the hog", || calls(&hog).len() == 1);
    let other = example(&s, "mischief", &["run"]);
    s.produce(1..20);
    s.until("the rest, on the other worker", || calls(&other).len() == 19);
    wait::throughout(seconds(8), "no second run", || attempts_of(&other, 0).is_empty());
    release(&s);
    s.await_drained();
    assert_eq!([calls(&hog).len(), calls(&other).len()], [1, 19]);
    assert!(!hog.log().contains("refused"));
}

#[test]
fn an_acknowledgement_is_refused_once_the_claim_is_lost() {
    let s = scenario(1);
    s.send([Record::new("wait")]);
    s.run();
    let worker = example(&s, "mischief", &["consumer"]);
    s.until("the job", || calls(&worker).len() == 1);
    worker.freeze();
    s.await_status("the message back", |queue| queue.ready == 1);
    worker.thaw();
    worker.await_log("refused 0");
    s.until("the job again", || calls(&worker).len() == 2);
    release(&s);
    worker.await_log("reported 0: Err(the outcome of");
    worker.await_log("reported 0: Ok");
    s.await_drained();
    worker.stop();
    assert_eq!(worker.log().matches("refused 0").count(), 1);
}

#[test]
fn a_job_that_times_out_spends_its_attempt_and_cannot_be_acknowledged() {
    let s = scenario(1);
    s.set("timeout", "1s").set("retry.max_attempts", 1);
    s.send([Record::new("wait")]);
    s.run();
    let worker = example(&s, "mischief", &["consumer"]);
    s.await_drained();
    assert_letters(&s, &[("wait", "exhausted", "timed out after 1s")]);
    worker.await_log("audit 0: false");
    release(&s);
    worker.await_log("reported 0: Err");
    worker.await_log("refused 0");
}

#[test]
fn an_acknowledgement_waits_for_redis_also_during_a_shutdown() {
    let s = scenario(1);
    s.set("lease", "1m");
    s.send([Record::new("wait")]);
    s.run();
    let worker = example(&s, "mischief", &["consumer"]);
    s.until("the job", || calls(&worker).len() == 1);
    s.redis.freeze();
    release(&s);
    worker.await_log("after 0: Ok");
    wait::throughout(seconds(1), "no answer", || !worker.log().contains("reported"));
    s.redis.thaw();
    worker.await_log("reported 0: Ok");

    std::fs::remove_file(s.dir.join("release")).unwrap();
    s.send([Record::new("wait")]);
    s.until("the second job", || calls(&worker).len() == 2);
    worker.terminate();
    wait::throughout(seconds(1), "the wait for the open job", || worker.is_running());
    release(&s);
    worker.wait().assert_code(0);
    s.await_drained();
}

#[test]
fn a_slow_consumer_holds_only_the_job_that_it_asked_for() {
    let s = scenario(1);
    s.set("shutdown_timeout", "1s").set("retry.max_attempts", 1);
    let video = |seconds| Record::new(json!({"name": "v", "seconds": seconds}).to_string());
    s.send([video(3600), video(0), Record::new("no video"), video(0)]);
    stage(&s, 4);
    let slow = example(&s, "videos", &[]);
    s.await_status("one running", |queue| (queue.running, queue.ready) == (1, 3));
    let quick = example(&s, "videos", &[]);
    s.await_status("the others finished", |queue| (queue.done_total, queue.dead_total) == (2, 1));
    for consumer in [&quick, &slow] {
        consumer.interrupt();
        consumer.wait().assert_code(0);
    }
    assert_eq!([slow.stdout().lines().count(), quick.stdout().lines().count()], [1, 2]);
    s.await_status("the long one back", |queue| (queue.ready, queue.dead_total) == (1, 1));
}

#[test]
fn a_batch_leaves_out_what_its_decoders_refuse() {
    let s = scenario(1);
    s.set("order", "key");
    s.send((0..300).map(|n| Record::new(format!("{n}C")).key(["a", "b", "c"][n % 3])));
    s.send([Record::new("70F").key("d"), Record::new("1C"), Record::new("2C").key(b"\xff")]);
    s.set("retry.on_failure", "dead-letter");
    stage(&s, 303);
    let worker = example(&s, "readings", &[]);
    s.await_drained();
    worker.interrupt();
    let output = worker.wait();
    output.assert_code(0).assert_says(&["saving 3\n", r#"{"a": 297.0, "b": 298.0, "c": 299.0}"#]);
    assert!(!output.stdout.contains("saving 4"), "a batch had two messages of a key");
    assert_letters(
        &s,
        &[
            ("70F", "rejected", "the unit must be C"),
            ("1C", "rejected", "the key is null"),
            ("2C", "rejected", "cannot decode the key"),
        ],
    );
}

#[test]
fn a_program_pauses_resumes_and_seeks_one_partition() {
    let s = scenario(2);
    s.run();
    s.await_drained();
    control(&s, &["pause", "typo"]).assert_code(1).assert_says(&["does not read topic typo"]);
    control(&s, &["pause", &s.topic, "1"]).assert_code(0);
    control(&s, &["pause", &s.topic, "2"]).assert_code(1).assert_says(&["does not read"]);
    s.produce(0..10);
    let worker = example(&s, "mischief", &["run"]);
    s.await_committed(0, 5);
    control(&s, &["3", &s.topic, "1"]).assert_code(0);
    assert_eq!((calls(&worker).len(), s.committed(1)), (5, Some(3)));

    control(&s, &["pause"]).assert_code(0);
    control(&s, &["resume", &s.topic, "1"]).assert_code(1).assert_says(&["stays paused"]);
    control(&s, &["resume"]).assert_code(0);
    s.await_drained();
    assert_eq!(calls(&worker).len(), 5 + 2);
}

#[test]
fn a_worker_refuses_a_queue_that_it_cannot_serve_as_configured() {
    let s = Scenario::new();
    let refusal = |way, says: &[&str]| {
        example(&s, "mischief", &[way]).wait().assert_code(1).assert_says(says);
    };
    refusal("run", &["queues.jobs.handler.type", "\"rust\""]);
    s.set("handler", json!({ "type": "rust" }));
    s.offramp(&["run", "--only", "worker"]).assert_code(2).assert_says(&["your own Rust program"]);
    s.set("delivery", "exactly-once");
    for way in WAYS {
        refusal(
            way,
            &["queues.jobs.delivery", "Worker::postgres", "message id", "idempotency key"],
        );
    }
}
