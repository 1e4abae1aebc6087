//! Redis and HTTP handlers behind TLS and logins, and secrets that stay secret.

use std::fs;

use offramp_tests::{
    Certificates, Https, Output, QUEUE, RedisCluster, RedisSentinels, Reply, Scenario, free_port,
    repository,
};
use serde_json::{Value, json};

use crate::common::use_priorities;

/// What follows `ACL SETUSER offramp on >PASSWORD` in the manual.
fn documented_rules() -> Vec<String> {
    let manual = fs::read_to_string(repository().join("docs/servers.md")).unwrap();
    let (_, rules) = manual.split_once("ACL SETUSER offramp on '>PASSWORD'").unwrap();
    let rules = rules.split("```").next().unwrap().split_whitespace().filter(|word| *word != "\\");
    rules.map(|rule| rule.trim_matches('\'').to_owned()).collect()
}

#[track_caller]
fn check(s: &Scenario) -> Output {
    let output = s.offramp(&["check"]);
    assert!(!output.text().contains("hunter"), "{}", output.text());
    output
}

#[test]
fn redis_with_tls_a_client_certificate_and_the_documented_permissions() {
    let (certificates, port) = (Certificates::new(), free_port().to_string());
    let Certificates { ca, server, client, .. } = &certificates;
    let tls = ["--tls-port", &port, "--tls-ca-cert-file", ca];
    let identity = ["--tls-cert-file", &server.certificate, "--tls-key-file", &server.key];
    let s = Scenario::builder().redis(&[tls, identity].concat()).build();
    let set_user =
        |rules: &[&str]| s.redis.query::<()>(&[&["ACL", "SETUSER", "offramp"], rules].concat());
    let rules = documented_rules();
    set_user(&["on", ">hunter/2#@"]);
    set_user(&Vec::from_iter(rules.iter().map(String::as_str)));
    let url = |login: &str| format!("rediss://{login}@127.0.0.1:{port}");

    s.config.set("redis.url", url("offramp:hunter/2#@"));
    s.config.set("redis.ca_file", &*Certificates::new().ca);
    check(&s).assert_code(1).assert_says(&["certificate", "redis.ca_file"]);
    s.config.set("redis.ca_file", &*client.key);
    check(&s).assert_code(2).assert_says(&["redis.ca_file", "PEM"]);
    s.config.set("redis.ca_file", &**ca);
    check(&s).assert_code(1).assert_says(&["redis.cert_file"]);
    s.config.set("redis.cert_file", &*client.certificate);
    s.config.set("redis.key_file", &*client.key);
    check(&s).assert_code(0);
    assert!(s.redis.keys("*").is_empty());

    s.config.set("redis.url", url("offramp:hunter3"));
    let run = s.run();
    run.await_log("refused the user and password");
    for output in [check(&s), s.offramp(&["status"])] {
        output.assert_says(&["refused the user and password", "redis.url"]);
        assert!(!(output.text() + &run.log()).contains("hunter"));
    }
    run.kill();
    s.config.set("redis.url", url("offramp:hunter/2#@"));
    set_user(&["-xadd", "-blpop"]);
    check(&s).assert_code(1).assert_says(&["+blpop +xadd"]);
    set_user(&["+xadd", "+blpop"]);
    s.config.set("redis.prefix", "other");
    check(&s).assert_code(1).assert_says(&["keys"]);
    s.config.set("redis.prefix", Value::Null);
    s.redis.query::<()>(&["ACL", "LOG", "RESET"]);

    use_priorities(&s);
    s.set("retry.max_attempts", 2).set("rate_limit", "1000/s");
    s.handler.reply(|call| Reply::fail_if(call.number() == 7));
    s.produce(0..50);
    let run = s.run();
    s.await_drained();
    s.redis.flush();
    s.produce(50..60);
    s.await_drained();
    for command in ["pause", "resume"] {
        s.offramp(&[command, QUEUE]).assert_code(0);
    }
    assert_eq!((s.dead_letters().len(), s.status().unread), (1, Some(0)));
    run.stop();
    s.handler.assert_each_succeeded_once((0..60).filter(|&number| number != 7));
    let denials: Vec<redis::Value> = s.redis.query(&["ACL", "LOG"]);
    assert_eq!(denials, []);
}

/// Checks that the servers are verified and want a client certificate, then handles ten messages.
fn start_over_tls(s: &Scenario, url: &str, Certificates { ca, client, .. }: &Certificates) {
    s.config.set("redis", json!({ "url": url, "ca_file": Certificates::new().ca }));
    check(s).assert_code(1).assert_says(&["certificate", "redis.ca_file"]);
    s.config.set("redis.ca_file", &**ca);
    check(s).assert_code(1).assert_says(&["redis.cert_file"]);
    s.config.set("redis.cert_file", &*client.certificate);
    s.config.set("redis.key_file", &*client.key);
    check(s).assert_code(0);
    s.produce(0..10);
    s.run();
    s.await_drained();
}

#[test]
fn sentinels_with_tls_lead_to_the_primary_and_to_its_successor() {
    let (s, certificates) = (Scenario::new(), Certificates::new());
    let fleet = RedisSentinels::with_tls(&certificates);
    start_over_tls(&s, &format!("rediss+sentinel://{}", fleet.address()), &certificates);

    let [old, new] = &fleet.nodes;
    fleet.fail_over(new);
    old.kill();
    s.produce(10..20);
    s.await_drained();
    s.handler.assert_none_lost(0..20);
}

#[test]
fn a_cluster_with_tls_redirects_to_the_queues_node_and_after_its_slot() {
    let (s, certificates) = (Scenario::new(), Certificates::new());
    let cluster = RedisCluster::with_tls(&certificates);
    // It never holds the slot, so every connection follows a redirect.
    let seed = cluster.nodes[2].announced_port();
    start_over_tls(&s, &format!("rediss+cluster://127.0.0.1:{seed}"), &certificates);

    cluster.migrate(&format!("{{{QUEUE}}}"), || s.produce(10..20));
    s.await_drained();
    s.handler.assert_none_lost(0..20);
}

#[test]
fn a_handler_with_a_private_ca_is_verified_and_its_secrets_go_nowhere_else() {
    let (s, certificates) = (Scenario::new(), Certificates::new());
    let https = Https::before(&s.handler, &certificates.server);
    let misnamed = Https::before(&s.handler, &certificates.named("elsewhere"));
    let secret_url = |https: &Https| https.url().replace("//", "//app:hunter1@") + "?key=hunter2";
    s.set("handler.headers.x-api-key", "hunter3").set("retry.max_attempts", 1);
    s.produce(0..3);

    s.set("handler.url", secret_url(&misnamed)).set("handler.ca_file", &*certificates.ca);
    check(&s).assert_code(1).assert_says(&["not valid for name", "ca_file"]);
    s.set("handler.url", secret_url(&https)).set("handler.ca_file", Value::Null);
    check(&s).assert_code(1).assert_says(&["certificate", "ca_file"]);
    let distrustful = s.spawn(s.command("offramp").env("RUST_LOG", "debug").arg("run"));
    assert!(s.await_problem("handler_down").mentions("certificate"));
    let status = s.offramp(&["status", "--json"]).text();
    distrustful.stop();

    s.set("handler.ca_file", &*certificates.ca);
    check(&s).assert_code(0);
    assert_eq!(s.handler.count(|_| true), 0);
    // The call that is cut short has an error that mentions the handler.
    let _gate = s.handler.hold(|call| call.number() == 1);
    let run = s.spawn(s.command("offramp").env("RUST_LOG", "debug").arg("run"));
    s.await_calls(3);
    s.await_committed(0, 1);
    s.await_successes(2);
    drop(https);
    let error = run.await_log("no answer from 127.0.0.1");
    let call = s.await_call_of(0);
    assert_eq!((call.header("x-api-key"), call.attempt()), (Some("hunter3"), 1));
    for text in [error, status, distrustful.log(), run.log()] {
        assert!(!text.contains("hunter"), "{text}");
    }
}
