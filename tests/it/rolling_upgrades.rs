//! The programs of version 0.1.0 are replaced one by one, while messages keep coming.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use offramp_tests::{
    PAYMENTS, Process, QUEUE, Record, Reply, SERVICES, Scenario, Site, command, repository,
};
use serde_json::json;

use crate::common::{act_on, await_next_commits, await_only_parked, park_failures};

static RELEASED: LazyLock<PathBuf> = LazyLock::new(|| {
    let output = Command::new(repository().join("deploy/local/released")).arg("path").output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
});

fn start_old(s: &Scenario, program: &str, arguments: &[&str]) -> Process {
    s.spawn(command(RELEASED.join(program)).current_dir(&s.dir).args(arguments))
}

/// The messages that 0.1.0 leaves rejected, waiting for a second attempt, and dead.
const HELD: u64 = 0;
const RETRYING: u64 = 1;
const DEAD: u64 = 2;
/// The one message of the partition that it pauses.
const PAUSED: u64 = 3;
const STEP: u64 = 600;

fn replace_in_order(order: [&str; 4]) {
    let site = Site::new();
    let s = &site.s;
    s.kafka.grow_topic(&s.topic, 2);
    park_failures(s);
    s.set("lease", "10s").set("concurrency", 4);
    s.handler.reply(|call| match (call.number(), call.attempt()) {
        (HELD | DEAD, 1) => Reply::reject(),
        (RETRYING, 1) => Reply::status(500),
        _ => Reply::ok().after_ms(10),
    });
    let old_command = |arguments: &[&str]| {
        start_old(s, "offramp", arguments).wait().assert_code(0);
    };
    let old = SERVICES.map(|service| start_old(s, "offramp", &["run", "--only", service]));
    s.send((0..PAUSED).map(|n| Record::numbered(n).key(format!("own{n}")).partition(0)));
    s.await_status("three parked", |queue| queue.parked == 3);
    old_command(&["message", "dead-letter", QUEUE, &format!("{}/0/{DEAD}", s.topic)]);
    old_command(&["pause", QUEUE, "--topic", &s.topic, "--partition", "1"]);
    s.send([Record::numbered(PAUSED).partition(1)]);

    let mut sent = PAUSED + 1;
    let mut send_more = || {
        let numbers = sent..sent + STEP;
        s.send(numbers.clone().map(|n| Record::numbered(n).key((n % 40).to_string()).partition(0)));
        s.send_to(&site.payments_topic, numbers.map(|n| site.ledger.payment(n)));
        sent += STEP;
    };
    send_more();
    s.await_successes(50);
    let new_processes = format!("offramp:{{{QUEUE}}}:v2:processes");
    for (replaced, service) in order.into_iter().enumerate() {
        send_more();
        s.run_only(service);
        s.until("the new process", || s.redis.query::<usize>(&["HLEN", &new_processes]) > replaced);
        s.await_problem_where("upgrade_waiting", |problem| problem.mentions(service));
        old[SERVICES.iter().position(|of| *of == service).unwrap()].stop();
    }
    send_more();

    s.await_no_problem("upgrade_waiting");
    s.await_successes((sent - PAUSED - 1) as usize);
    s.await_drained_by(&site.payments_group, &site.payments_topic);
    site.ledger.assert_booked_once(PAUSED + 1..sent);
    assert_eq!(s.status_of_all().queue(PAYMENTS).dead_total, 0);
    assert!(s.status().problem("state_lost").is_none());

    // What only the old Redis keys knew is in Kafka now.
    await_next_commits(s);
    s.redis.flush();
    assert_eq!(s.await_problem("key_held").offset, Some(HELD as i64));
    assert_eq!(s.await_problem("paused").partition, Some(1));
    s.await_status("two parked", |queue| queue.parked == 2);
    assert_eq!([HELD, RETRYING, PAUSED].map(|n| s.handler.calls_of(n).len()), [1, 1, 0]);
    s.handler.reply(|_| Reply::ok());
    act_on(s, "retry", HELD);
    act_on(s, "retry", RETRYING);
    s.offramp(&["resume", QUEUE]).assert_code(0);
    s.offramp(&["dead", "redrive", QUEUE, "--all"]).assert_code(0);
    s.await_drained();
    site.await_redriven(QUEUE);

    s.handler.assert_each_succeeded_once(0..sent);
    s.handler.assert_key_order();
    assert_eq!(s.handler.calls_of(RETRYING)[1].attempt(), 2);
    for calls in [HELD, RETRYING, DEAD].map(|number| s.handler.calls_of(number)) {
        assert_eq!(calls[0].id(), calls[1].id());
    }
}

#[test]
#[ignore = "it builds version 0.1.0"]
fn with_the_committer_first() {
    replace_in_order(["committer", "prioritizer", "ingestor", "worker"]);
}

#[test]
#[ignore = "it builds version 0.1.0"]
fn with_the_workers_first() {
    replace_in_order(["worker", "ingestor", "prioritizer", "committer"]);
}

#[test]
#[ignore = "it builds version 0.1.0"]
fn with_the_ingestor_first() {
    replace_in_order(["ingestor", "committer", "worker", "prioritizer"]);
}

#[test]
#[ignore = "it builds version 0.1.0"]
fn with_the_prioritizer_first() {
    replace_in_order(["prioritizer", "worker", "committer", "ingestor"]);
}

#[test]
#[ignore = "it builds version 0.1.0"]
fn urgent_messages_that_ran_ahead_of_a_backlog_do_not_run_again() {
    for loses_redis in [false, true] {
        let s = Scenario::new();
        s.set("order", "none").set("priority.header", "priority").set("max_staged", "1MiB");
        let is_urgent = |number: u64| number.is_multiple_of(10);
        let record = |n| {
            Record::numbered(n).padded(1_000).priority(if is_urgent(n) { "high" } else { "low" })
        };
        s.send((0..4_000).map(record));
        let low = s.handler.hold(|call| call.priority() == "low");
        let old = start_old(&s, "offramp", &["run", "--only", "ingestor,prioritizer,committer"]);
        s.await_status("urgent messages from far ahead", |queue| {
            queue.priority("high").ready > 200
        });
        let worker = start_old(&s, "offramp", &["run", "--only", "worker"]);
        s.await_status("the urgent ones done", |queue| queue.done_total == 400);
        // It is killed, so that no call of a low priority succeeds without being reported.
        worker.kill();
        old.stop();
        if loses_redis {
            s.redis.flush();
        }

        low.open();
        s.run();
        s.await_drained();
        s.handler.assert_none_lost(0..4_000);
        assert_eq!(s.handler.count(|call| is_urgent(call.number())), 400);
    }
}

#[test]
#[ignore = "it builds version 0.1.0"]
fn a_rust_worker_that_was_not_built_again_does_no_harm_even_after_a_loss_of_redis() {
    let s = Scenario::new();
    s.set("handler", json!({ "type": "rust" }));
    let send = |numbers: std::ops::Range<u64>| {
        s.send(numbers.map(|number| Record::new(format!(r#"{{"to":"{number}@example.com"}}"#))));
    };
    let old = start_old(&s, "offramp", &["run", "--only", "ingestor,prioritizer,committer"]);
    let old_worker = start_old(&s, "emails", &[QUEUE, "127.0.0.1:0"]);
    send(0..200);
    s.await_drained();
    s.run_without_workers();
    old.stop();

    for round in 1..=2 {
        s.await_problem_where("upgrade_waiting", |of| of.mentions("is upgraded"));
        send(round * 200..round * 200 + 200);
        s.await_status("all staged", |queue| queue.ready == round * 200);
        await_next_commits(&s);
        s.redis.flush();
    }
    let worker = s.spawn(s.command("examples/emails").args([QUEUE, "127.0.0.1:0"]));
    s.await_drained();
    await_only_parked(&s, 0);
    let sent = old_worker.stdout() + &worker.stdout();
    assert!((0..600).all(|number| sent.matches(&format!("to {number}@")).count() == 1), "{sent}");
    assert_eq!((old_worker.stdout().lines().count(), s.dead_letters().len()), (200, 0));
}
