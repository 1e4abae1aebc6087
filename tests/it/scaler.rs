//! The scaler, under events that the test makes up.

use offramp_tests::{Nats, Process, ScaleEvents, Scenario, is_alive};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

/// Starts a scaler that keeps between one and three workers, and no ingestor.
fn start(s: &Scenario, nats: &Nats, scaler: Value) -> (Process, ScaleEvents) {
    s.config.set("nats.url", nats.url());
    s.config.set("scaler", scaler);
    s.set("scale", json!({ "min": 1, "max": 3, "ingestors": { "min": 0, "max": 1 } }));
    let scaler = s.spawn(&mut s.command("offramp-scaler"));
    scaler.await_log("listening for");
    (scaler, ScaleEvents::subscribe(nats))
}

/// Repeats an event, as the monitor does, until it has had its effect.
#[track_caller]
fn ask(s: &Scenario, events: &ScaleEvents, service: &str, count: i64, done: impl Fn() -> bool) {
    s.until(&format!("{count} {service}s to be applied"), || {
        events.publish(service, ScaleEvents::make(service, count, 0));
        done()
    });
}

#[test]
fn a_command_gets_each_fresh_count_within_bounds_and_nothing_else() {
    let (s, nats) = (Scenario::new(), Nats::new(&[]));
    // Its first run fails.
    let script = r#"test -e tried || { touch tried; exit 1; }; echo "$1" >>applied"#;
    let command = ["sh", "-c", script, "sh", "{queue}-{service}={desired}; $HOME"];
    let (scaler, events) = start(&s, &nats, json!({ "type": "command", "command": command }));
    let applied = || s.lines("applied");
    ask(&s, &events, "worker", 1000, || applied().len() == 1);
    scaler.await_log("it will run again");

    let changed = |pointer: &str, value: Value| {
        let mut event = ScaleEvents::make("worker", 2, 0);
        *event.pointer_mut(pointer).unwrap() = value;
        event
    };
    for bad in [
        ScaleEvents::make("worker", 2, 60),
        // Fresh, but older than one that was applied.
        ScaleEvents::make("worker", 2, 10),
        ScaleEvents::make("worker", 2, -3600),
        ScaleEvents::make("worker", -2, 0),
        changed("/type", "offramp.scale.v2".into()),
        changed("/time", "yesterday".into()),
        changed("/data/queue", "other".into()),
        changed("/data/desired", "2".into()),
        json!([]),
    ] {
        events.publish("worker", bad);
    }
    events.publish("worker", "{");
    events.publish("committer", ScaleEvents::make("committer", 2, 0));
    // Events are taken in order, so any of those that counted would show before this one.
    ask(&s, &events, "ingestor", 1, || applied().len() >= 2);
    ask(&s, &events, "worker", 0, || applied().len() >= 3);
    scaler.stop();
    let expected = ["jobs-worker=3; $HOME", "jobs-ingestor=1; $HOME", "jobs-worker=1; $HOME"];
    assert_eq!(applied(), expected);
    assert!(!scaler.log().contains("scaling workers to 2"), "{}", scaler.log());
    scaler.await_log("ignoring a scale event");
}

#[test]
fn processes_are_started_restarted_stopped_gently_and_never_orphaned() {
    let (s, nats) = (Scenario::new(), Nats::new(&[]));
    s.set("concurrency", 1);
    let gate = s.handler.hold(|_| true);
    s.run_without_workers();
    let (scaler, events) = start(&s, &nats, json!({ "type": "process" }));
    let first = s.await_some("the minimum", || scaler.children().pop());
    kill_process(Pid::from_raw(first as i32).unwrap(), Signal::KILL).unwrap();
    s.until("another worker", || scaler.children().iter().any(|&id| id != first));

    ask(&s, &events, "worker", 9, || scaler.children().len() == 3);
    s.produce(0..3);
    s.await_calls(3);
    ask(&s, &events, "worker", 0, || scaler.log().matches("stopping on SIGTERM").count() == 2);
    assert_eq!(scaler.children().len(), 3, "open calls are finished first");
    gate.open();
    s.until("one worker", || scaler.children().len() == 1);
    s.await_drained();
    s.handler.assert_each_once(0..3);

    ask(&s, &events, "ingestor", 1, || scaler.children().len() == 2);
    let children = scaler.children();
    scaler.stop();
    assert!(!children.iter().any(|&id| is_alive(id)));

    let (scaler, _) = start(&s, &nats, json!({ "type": "process" }));
    let worker = s.await_some("the minimum", || scaler.children().pop());
    scaler.kill();
    s.until("the worker to follow its scaler", || !is_alive(worker));
}

#[test]
fn replicas_get_the_queue_and_servers_that_run_was_given_as_flags() {
    let (s, nats) = (Scenario::new(), Nats::new(&[]));
    s.config.set("nats.url", nats.url());
    s.config.set("scaler.type", "process");
    s.config.set("redis.url", format!("redis://127.0.0.1:{}", offramp_tests::free_port()));
    s.produce(0..3);
    let (redis, handler) = (s.redis.url(), "echo $MESSAGE_OFFSET >>handled");
    let flags = ["--topic", &s.topic, "--redis", &redis, "--until-drained"];
    let output = s.offramp(&[&["run"][..], &flags[..], &["--", "sh", "-c", handler]].concat());
    output.assert_code(0).assert_says(&["started worker", "stopped worker"]);
    assert_eq!(s.lines("handled").len(), 3);
}

#[test]
fn a_service_that_cannot_run_is_refused() {
    let s = Scenario::new();
    let refused = |only, says: &[&str]| {
        s.offramp(&["run", "--only", only]).assert_code(2).assert_says(says);
    };
    refused("ingestor,scaler", &["add [scaler]"]);
    s.config.set("scaler", json!({ "type": "command", "command": ["no-such-tool", "{desired}"] }));
    refused("scaler", &["nats.url"]);
    s.config.set("nats.url", format!("nats://127.0.0.1:{}", offramp_tests::free_port()));
    refused("scaler", &["scaler.command", "no-such-tool"]);
    s.set("handler", json!({ "type": "rust" }));
    refused("ingestor,worker", &["your own Rust program"]);
}
