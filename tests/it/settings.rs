//! Reading the configuration, and refusing a wrong one.

use std::fs;

use offramp_tests::{Output, QUEUE, SERVICES, Scenario};
use serde_json::{Value, json};

fn validate(s: &Scenario) -> Output {
    s.offramp(&["check", "--offline"])
}

#[test]
fn a_wrong_setting_is_named_with_its_file_and_the_remedy() {
    let s = Scenario::new();
    let cases: [(&str, Value, &[&str]); 15] = [
        ("concurency", json!(4), &["concurrency"]),
        ("retry.max_atempts", json!(4), &["max_attempts"]),
        ("handler.content_typ", json!("text/plain"), &["content_type"]),
        ("order", json!("keys"), &["partition"]),
        ("start", json!("beginning"), &["earliest"]),
        ("concurrency", json!(0), &[]),
        ("concurrency", json!("many"), &[]),
        ("timeout", json!("soon"), &[]),
        ("max_staged", json!("plenty"), &[]),
        ("rate_limit", json!("fast"), &["/s"]),
        ("delivery", json!("exactly-once"), &[]),
        ("priority.default", json!("urgent"), &["normal"]),
        ("priority.weights", json!([1, 2]), &[]),
        ("priority.field", json!("customer.tier"), &["/"]),
        ("priority.levels", json!(["a", "b", "c", "d", "e", "f", "g", "h", "normal"]), &["8"]),
    ];
    for (key, value, hints) in cases {
        let setting = format!("queues.{QUEUE}.{key}");
        s.set(key, value);
        validate(&s).assert_code(2).assert_says(&[&setting, "offramp.toml"]).assert_says(hints);
        s.set(key, Value::Null).set("priority", Value::Null);
    }
    validate(&s).assert_code(0);
}

#[test]
fn every_program_refuses_a_wrong_setting() {
    let s = Scenario::new();
    s.set("concurency", 4);
    let services = SERVICES.map(|name| s.spawn(&mut s.command(&format!("offramp-{name}"))));
    for process in [s.run(), s.start(&["status"])].into_iter().chain(services) {
        process.wait().assert_code(2).assert_says(&["concurency", "concurrency"]);
    }
}

#[test]
fn a_property_that_would_break_a_promise_is_refused() {
    let s = Scenario::new();
    for property in ["enable.auto.commit", "group.id", "no.such.property"] {
        s.config.set("kafka.properties", json!({ property: "true" }));
        validate(&s).assert_code(2).assert_says(&["kafka.properties", property]);
    }
}

#[test]
fn queues_need_plain_names_topics_and_groups_of_their_own() {
    let s = Scenario::new();
    s.add_queue("Bad Name", &s.topic);
    validate(&s).assert_code(2).assert_says(&["Bad Name"]);
    s.config.set("queues.Bad Name", Value::Null);

    s.add_queue("twin", &s.topic);
    s.config.set("queues.twin.group", s.group.name());
    validate(&s).assert_code(2).assert_says(&[QUEUE, "twin", "group"]);
    s.config.set("queues.twin", Value::Null);

    for topics in [json!([]), json!(["^emails("])] {
        s.set("topics", topics);
        validate(&s).assert_code(2).assert_says(&["queues.jobs.topics"]);
    }
}

#[test]
fn the_environment_overrides_the_file() {
    let s = Scenario::new();
    s.set("handler.url", s.handler.url() + "file");
    s.produce(0..1);
    let mut run = s.command("offramp");
    run.env("OFFRAMP_QUEUES__JOBS__HANDLER__URL", s.handler.url() + "environment");
    s.spawn(run.env("OFFRAMP_NOT_A_SETTING", "1").arg("run"));
    assert_eq!(s.await_call_of(0).path, "/environment");
}

#[test]
fn a_wrong_variable_is_named() {
    let s = Scenario::new();
    for (name, value) in [("OFFRAMP_QUEUES__JOBS__LEASE", "soon"), ("OFFRAMP_KAFKA__BROKER", "x")] {
        let check = s.spawn(s.command("offramp").env(name, value).args(["check", "--offline"]));
        check.wait().assert_code(2).assert_says(&[name]);
    }
    s.set("handler.url", "${UNSET_HANDLER_URL}");
    s.run_only("worker").wait().assert_code(2).assert_says(&["UNSET_HANDLER_URL", "handler.url"]);
}

#[test]
fn the_file_is_found_by_flag_or_variable_and_may_come_from_windows() {
    let s = Scenario::new();
    let text = fs::read_to_string(s.config.path()).unwrap();
    fs::write(s.dir.join("my file.toml"), format!("\u{feff}{}", text.replace('\n', "\r\n")))
        .unwrap();
    fs::remove_file(s.config.path()).unwrap();

    validate(&s).assert_code(2).assert_says(&["offramp.toml", "init"]);
    s.offramp(&["check", "--offline", "--config", "my file.toml"]).assert_code(0);
    let mut check = s.command("offramp");
    check.env("OFFRAMP_CONFIG", "my file.toml").args(["check", "--offline"]);
    s.spawn(&mut check).wait().assert_code(0);
}

#[test]
fn a_syntax_error_gives_its_line() {
    let s = Scenario::new();
    fs::write(s.config.path(), "[kafka]\n\nbrokers = 'unclosed\n").unwrap();
    validate(&s).assert_code(2).assert_says(&["offramp.toml", "line 3"]);
}

#[test]
fn a_wrong_password_is_reported_but_never_printed() {
    let s = Scenario::builder().redis(&["--requirepass", "right"]).build();
    s.config.set("redis.url", format!("redis://:hunter2@{}", s.redis.address()));
    let run = s.run();
    run.await_log(&s.redis.address());
    let check = s.offramp(&["check"]);
    check.assert_code(1).assert_says(&["redis"]);
    run.kill();
    for text in [check.text(), s.offramp(&["status"]).text(), run.log()] {
        assert!(!text.contains("hunter2"), "{text}");
    }
}
