//! What handlers and operators see of tenants, and pausing one.

use std::fs;
use std::ops::Range;

use offramp_tests::{
    Call, Gate, Handler, QUEUE, QueueStatus, Record, Reply, ScaleEvents, Scenario, free_port,
    repository, web,
};
use serde_json::{Value, json};

use crate::checkpoint::decide;
use crate::console::{await_console, console_port};
use crate::scaling::{elastic, gauge};

/// It would do harm in a header, a shell or a terminal.
const ODD: &str = "Zoë's $(touch x); \x1b[2J\r\n";

pub fn with_tenants() -> Scenario {
    let s = Scenario::new();
    s.set("tenant.field", "header:tenant");
    s
}

pub fn produce_for(s: &Scenario, tenant: &str, numbers: Range<u64>) {
    // In JSON's quotes, since a header that is not printable may be read as a number.
    s.produce_with(numbers, |record| record.header("tenant", json!(tenant).to_string()));
}

fn tenant_of(call: &Call) -> &str {
    call.header("offramp-tenant").unwrap()
}

fn is_held(queue: &QueueStatus, tenant: &str, reason: &str) -> bool {
    queue.tenant(tenant).is_some_and(|tenant| tenant.held_back.as_deref() == Some(reason))
}

#[test]
fn each_kind_of_handler_is_told_the_tenant_only_in_a_queue_with_tenants() {
    let s = with_tenants();
    s.set("concurrency", 1).set("order", "partition");
    produce_for(&s, ODD, 0..1);
    s.produce(1..2);
    produce_for(&s, "nul\0", 2..3);
    let (_, plain) = s.add_queue("plain", &s.topic);
    let (_, batches) = s.add_queue("batches", &s.topic);
    s.config.set("queues.batches.handler.batch", 10);
    s.add_queue("exec", &s.topic);
    let script = r#"printf '<%s|%s>' "$${MESSAGE_TENANT-unset}" "$MESSAGE_TENANT_BASE64" >> told"#;
    s.config.set("queues.exec.handler", json!({ "type": "exec", "command": ["sh", "-c", script] }));
    for queue in ["batches", "exec"] {
        s.config.set(&format!("queues.{queue}.tenant.field"), "header:tenant");
        s.config.set(&format!("queues.{queue}.order"), "partition");
    }
    s.run_until_drained();

    let encoded = "Zo%C3%AB%27s%20%24%28touch%20x%29%3B%20%1B%5B2J%0D%0A";
    assert_eq!(Vec::from_iter(s.handler.calls().iter().map(tenant_of)), [encoded, "", "nul%00"]);
    assert_eq!(plain.count(|call| call.header("offramp-tenant").is_none()), 3);
    let objects = |call: Call| serde_json::from_slice::<Vec<Value>>(&call.body).unwrap();
    let told = batches.calls().into_iter().flat_map(objects).map(|of| of["tenant"].clone());
    assert_eq!(Vec::from_iter(told), [ODD, "", "nul\0"]);
    let told = fs::read_to_string(s.dir.join("told")).unwrap();
    assert_eq!(told, format!("<{ODD}|><|><unset|bnVsAA==>"));

    s.offramp(&["pause", "plain", "--tenant", "acme"])
        .assert_code(1)
        .assert_says(&["has no tenants", "queues.plain.tenant.field"]);
    s.offramp(&["resume", QUEUE, "--tenant", "acme", "--partition", "0"])
        .assert_code(2)
        .assert_says(&["name either"]);
}

#[test]
fn the_manuals_webhook_sender_reaches_each_customer() {
    let (s, bakery) = (Scenario::new(), Handler::default());
    let customers = json!({ "acme": s.handler.url() + "hook", "bakery": bakery.url() });
    fs::write(s.dir.join("customers.json"), customers.to_string()).unwrap();
    let script = repository().join("examples/python/webhooks.py");
    s.set("handler", json!({ "type": "pipe", "command": ["python3", script] }));
    s.set("tenant.field", "/customer").set("concurrency", 2);
    bakery.reply(|_| Reply::status(410));
    let events = ["acme", "bakery", "nobody"].map(|name| json!({ "customer": name }).to_string());
    s.send(events.iter().map(Record::new));
    s.run_until_drained();

    let sent =
        |to: &Handler| Vec::from_iter(to.calls().iter().map(|of| (of.path.clone(), of.text())));
    assert_eq!(sent(&s.handler), [("/hook".to_owned(), events[0].clone())]);
    assert_eq!(sent(&bakery), [("/".to_owned(), events[1].clone())]);
    assert_eq!(s.dead_letters().len(), 2);
}

#[test]
fn hundreds_of_paused_tenants_stay_paused_through_a_loss_of_redis() {
    let s = with_tenants();
    let port = console_port(&s);
    s.run();
    await_console(&s, port);
    let name = |number: u64| format!("a-customer-with-a-long-name-{number}");
    let post_all = |verb: &str, numbers: Range<u64>| {
        let request = &format!("POST /api/queues/{QUEUE}/{verb}");
        // Each request waits for the committer's next round.
        std::thread::scope(|scope| {
            for lane in 0..60 {
                let numbers = numbers.clone().skip(lane).step_by(60);
                scope.spawn(move || {
                    for body in numbers.map(|number| json!({ "tenant": name(number) })) {
                        assert_eq!(web(port, request, &[], &body.to_string()).unwrap().status, 200);
                    }
                });
            }
        });
    };
    post_all("pause", 0..240);
    post_all("resume", 0..40);
    decide(&s, "pause", &["--tenant", ODD]);
    let paused =
        |queue: &QueueStatus| queue.problems.iter().filter(|of| of.code == "paused").count();
    assert_eq!(paused(&s.status()), 201);

    s.redis.flush();
    s.send((0..240).map(|number| Record::numbered(number).header("tenant", name(number))));
    produce_for(&s, ODD, 240..250);
    s.await_successes(40);
    let status = s.await_status("the others parked", |queue| {
        queue.parked == 210 && queue.tenant(ODD).is_some_and(|tenant| tenant.parked == 10)
    });
    s.handler.assert_each_once(0..40);
    assert_eq!((paused(&status), status.tenants.len()), (201, 20));
    assert!(status.tenants[0].name == ODD && is_held(&status, ODD, "paused"));
    s.offramp(&["message", "show", QUEUE, &format!("{}/0/240", s.topic)])
        .assert_says(&["until its tenant is resumed"]);
    let shown = s.offramp(&["status"]).stdout;
    assert!(shown.contains(r"\u{1b}[2J") && !shown.contains(['\x1b', '\r']), "{shown}");

    // The remedy is a command that a shell takes as it is.
    let remedy = &status.problems.iter().find(|of| of.message.contains("Zoë")).unwrap().remedy;
    let program = s.command("offramp").get_program().to_owned();
    let mut bash = offramp_tests::command("bash");
    bash.current_dir(&s.dir).args(["-c", &remedy.replacen("offramp", "\"$0\"", 1)]).arg(program);
    s.spawn(&mut bash).wait().assert_code(0).assert_says(&["is resumed"]);
    s.await_successes(50);
    s.offramp(&["resume", QUEUE, "--tenant", "typo"])
        .assert_code(0)
        .assert_says(&["was not paused"]);

    s.offramp(&["resume", QUEUE]).assert_code(0);
    s.await_drained();
    s.handler.assert_each_once(0..250);
    s.await_no_problem("paused");
}

#[test]
fn a_paused_tenants_flood_is_set_aside_as_parked_and_wants_no_workers() {
    let s = with_tenants();
    let nats = elastic(&s);
    s.set("max_staged", "128KiB").set("max_parked", "128KiB");
    s.produce_with(0..1_000, |record| record.padded(1_000).header("tenant", "acme"));
    produce_for(&s, "quiet", 1_000..1_010);
    s.offramp(&["pause", QUEUE, "--tenant", "acme"]).assert_code(0);
    let events = ScaleEvents::subscribe(&nats);
    s.run();
    s.await_successes(10);
    let status = s.await_status("all of the flood parked", |queue| {
        queue.parked + queue.set_aside_parked == 1_000
            && queue.tenant("acme").is_some_and(|of| (of.waiting, of.parked) == (0, 1_000))
    });
    assert!(status.set_aside > 0 && status.problems.len() == 1, "{status:?}");
    s.offramp(&["message", "show", QUEUE, &format!("{}/0/999", s.topic)])
        .assert_says(&["set aside, and paused, until its tenant is resumed"]);
    s.until("no worker to be wanted", || {
        events.of("worker").last().is_some_and(|scale| (scale.backlog, scale.desired) == (0, 0))
    });
    s.handler.assert_each_once(1_000..1_010);

    s.offramp(&["resume", QUEUE, "--tenant", "acme"]).assert_code(0);
    s.await_drained();
    s.handler.assert_each_once(0..1_010);
}

#[test]
fn status_says_why_each_tenant_waits_and_blames_nothing_else() {
    let s = with_tenants();
    let overrides = json!({ "capped": { "concurrency": 2 }, "paced": { "rate_limit": "2/s" } });
    s.set("tenant.overrides", overrides).set("retry.max_attempts", 1000);
    let gate = Gate::default();
    let held = Reply::ok().held_by(&gate);
    s.handler.reply(move |call| match tenant_of(call) {
        "capped" => held.clone(),
        "down" => Reply::status(500).body("no database"),
        "refusing" => Reply::status(429),
        _ => Reply::ok(),
    });
    let keyed = |number| Record::numbered(number).key(format!("k{}", number % 4));
    s.send((0..400).map(|number| keyed(number).header("tenant", "capped")));
    produce_for(&s, "paced", 400..700);
    produce_for(&s, "down", 700..900);
    produce_for(&s, "refusing", 900..1000);
    let port = free_port();
    s.start(&["run", "--listen", &format!("127.0.0.1:{port}")]);

    let reasons = [
        ("capped", "concurrency"),
        ("paced", "rate_limit"),
        ("down", "failing"),
        ("refusing", "busy"),
    ];
    let status = s.await_status("each tenant's reason", |queue| {
        reasons.iter().all(|(tenant, reason)| is_held(queue, tenant, reason))
            && queue.problem("tenant_busy").is_some()
    });
    let names = Vec::from_iter(status.tenants.iter().map(|tenant| &*tenant.name));
    assert_eq!(names, reasons.map(|(tenant, _)| tenant));
    let capped = &status.tenants[0];
    assert_eq!((capped.waiting, capped.running, capped.parked), (398, 2, 0));
    assert!(capped.oldest_wait_seconds > Some(5.0) && capped.error.is_none(), "{capped:?}");
    assert!(status.tenants[2].error.as_ref().unwrap().contains("no database"));
    let codes = Vec::from_iter(status.problems.iter().map(|problem| &*problem.code));
    assert_eq!(codes, ["tenant_failing", "tenant_busy"]);
    assert!(
        status.problems[0].mentions("--tenant down") && status.problems[1].mentions("refusing")
    );
    s.offramp(&["status"]).assert_says(&["TENANT of jobs", "failing: HTTP 500", "concurrency"]);

    for (series, value) in [
        ("offramp_tenants{", 4.0),
        ("offramp_tenants_backed_off{", 2.0),
        (r#"offramp_tenant_waiting{queue="jobs",tenant="capped"}"#, 398.0),
    ] {
        s.until(series, || gauge(port, series) == Some(value));
    }
    assert_eq!(gauge(port, r#"offramp_tenant_waiting{queue="jobs",tenant="down"}"#), None);

    s.handler.reply(|_| Reply::ok());
    gate.open();
    s.await_no_problem("tenant_failing");
}

#[test]
fn the_handler_is_down_only_while_no_tenant_succeeds() {
    let s = with_tenants();
    s.set("retry.max_attempts", 1000);
    s.handler.reply(|_| Reply::status(500));
    produce_for(&s, "a", 0..50);
    s.run();
    let status = s.await_status("a failing tenant", |of| of.problem("tenant_failing").is_some());
    assert!(status.problem("handler_down").is_none(), "{status:?}");

    produce_for(&s, "b", 50..100);
    produce_for(&s, "c", 100..150);
    assert!(s.await_problem("handler_down").mentions("HTTP 500"));
    s.handler.reply(|call| Reply::fail_if(tenant_of(call) != "b"));
    s.await_status("only two failing tenants", |queue| {
        queue.problem("handler_down").is_none() && queue.problem("tenant_failing").is_some()
    });
}

#[test]
fn workers_are_asked_for_only_where_the_tenants_limits_leave_them_work() {
    let s = with_tenants();
    let nats = elastic(&s);
    s.set("concurrency", 4).set("tenant.overrides.capped.concurrency", 2);
    s.handler.reply(|call| match tenant_of(call) {
        "refusing" => Reply::status(429),
        _ => Reply::ok().after_ms(50),
    });
    produce_for(&s, "capped", 0..5_000);
    let events = ScaleEvents::subscribe(&nats);
    s.run();
    let is_measured = |reason: &str| reason.contains("waiting at");
    s.until("two decisions", || {
        events.of("worker").iter().filter(|scale| is_measured(&scale.reason)).count() >= 2
    });
    let all = events.of("worker");
    assert!(all.iter().all(|scale| scale.desired <= 1), "{all:?}");

    produce_for(&s, "refusing", 5_000..6_000);
    s.until("refusals", || s.handler.count(|call| tenant_of(call) == "refusing") > 0);
    produce_for(&s, "free", 6_000..11_000);
    events.await_workers("all three", |scale| scale.desired == 3);
}
