//! `--listen`, and the alert rules and the dashboard in `deploy/`, against real Prometheus.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use offramp_tests::{
    Nats, Process, Reply, Scenario, Server, command, curl, curl_json, free_port, repository,
    scratch_dir,
};
use serde_json::{Value, json};

use crate::common::use_priorities;

struct Prometheus(Server);

impl Prometheus {
    fn scraping(targets: &[String]) -> Self {
        let (dir, port) = (scratch_dir("prometheus"), free_port());
        // JSON is YAML.
        let config = json!({
            "global": { "scrape_interval": "1s" },
            "scrape_configs": [{ "job_name": "offramp", "static_configs": [{ "targets": targets }] }],
        });
        fs::write(dir.join("prometheus.yml"), config.to_string()).unwrap();
        let mut prometheus = command("prometheus");
        prometheus
            .current_dir(dir)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        prometheus.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let server = Server::new("prometheus", port, prometheus);
        server.start();
        Self(server)
    }

    /// The values of the series that have one.
    fn query(&self, query: &str) -> Vec<f64> {
        let url = format!("http://{}/api/v1/query", self.0.address());
        let reply =
            curl_json(&[&url, "--data-urlencode", &format!("query={query}")]).unwrap_or_default();
        let series = reply["data"]["result"].as_array().into_iter().flatten();
        let values =
            series.map(|series| series["value"][1].as_str().unwrap().parse::<f64>().unwrap());
        values.filter(|value| value.is_finite()).collect()
    }
}

fn listen(s: &Scenario, service: &str) -> (String, Process) {
    let address = format!("127.0.0.1:{}", free_port());
    let process = s.start(&["run", "--only", service, "--listen", &address]);
    (address, process)
}

fn read(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

/// The metrics that a text names, without the suffixes of a histogram's parts.
fn names_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter(|word| word.starts_with("offramp_"));
    names
        .map(|name| {
            ["_bucket", "_sum", "_count"]
                .iter()
                .find_map(|end| name.strip_suffix(end))
                .unwrap_or(name)
        })
        .collect()
}

#[test]
fn prometheus_counts_what_happened_and_answers_every_query_of_the_dashboard() {
    let s = Scenario::with_partitions(2);
    use_priorities(&s);
    s.set("tenant", json!({ "field": "header:tenant", "overrides": { "acme": { "weight": 2 } } }));
    let is_busy = AtomicBool::new(true);
    s.handler.reply(move |call| match (call.number(), call.attempt()) {
        (0..3, 1) => Reply::status(500),
        (3, _) => Reply::reject(),
        (4, _) if is_busy.swap(false, Ordering::Relaxed) => Reply::status(503),
        (90..100, _) => Reply::ok().after_ms(120),
        _ => Reply::ok(),
    });
    let nats = Nats::new(&[]);
    s.config.set("nats.url", nats.url());
    s.config.set("scaler", json!({ "type": "command", "command": ["true", "{desired}"] }));
    // A standby must add nothing to the counts.
    let services =
        ["ingestor", "prioritizer", "prioritizer", "worker", "committer", "lag-monitor,scaler"];
    let targets = services.map(|service| listen(&s, service).0);
    let prometheus = Prometheus::scraping(&targets);
    let await_value = |query: &str, value: f64| {
        s.until(&format!("{query} to be {value}"), || prometheus.query(query) == [value]);
    };
    // Series start at zero, or `rate` would miss the first failure of each kind.
    await_value("sum(up)", services.len() as f64);
    await_value("sum(offramp_dead_letters_total)", 0.0);
    await_value("sum(offramp_attempts_total)", 0.0);
    await_value("sum(offramp_ingested_total)", 0.0);
    let count_series = r#"count({__name__=~"offramp_.*_(total|bucket)"})"#;
    await_value("count(offramp_leading)", 4.0);
    await_value("sum(offramp_leading)", 3.0);
    await_value("sum(offramp_scale_events_ignored_total)", 0.0);
    let series = prometheus.query(count_series);

    s.produce_with(0..90, |record| record.priority("low"));
    s.produce_with(90..100, |record| record.priority("high"));
    s.produce_with(100..101, |record| record.priority("no such level"));
    s.produce_with(101..102, |record| record.header("priority", b"\xff\xfe\xfd"));
    s.await_drained();
    for (query, value) in [
        (r#"sum(offramp_ingested_total{queue="jobs",priority="low"})"#, 90),
        (r#"sum(offramp_ingested_total{priority="normal"})"#, 2),
        ("sum(offramp_unknown_priorities_total)", 1),
        ("sum(offramp_unreadable_fields_total)", 1),
        ("sum(offramp_unread_seconds_count)", 102),
        ("sum(offramp_ingestor_partitions)", 2),
        (r#"sum(offramp_attempts_total{outcome="done",priority="high"})"#, 10),
        (r#"sum(offramp_attempts_total{outcome="done"})"#, 101),
        (r#"sum(offramp_attempts_total{outcome="retry"})"#, 3),
        (r#"sum(offramp_attempts_total{outcome="busy"})"#, 1),
        (r#"sum(offramp_attempts_total{outcome="reject"})"#, 1),
        (r#"sum(offramp_finished_total{result="done"})"#, 101),
        (r#"sum(offramp_finished_total{result="dead"})"#, 1),
        (r#"sum(offramp_dead_letters_total{reason="rejected"})"#, 1),
        ("sum(offramp_handler_seconds_count)", 106),
        (r#"sum(offramp_handler_seconds_count{priority="high"})"#, 10),
        (r#"sum(offramp_handler_seconds_bucket{priority="high",le="0.1"})"#, 0),
        // A message that a worker gives back unstarted waits twice.
        ("sum(offramp_wait_seconds_count) >= bool 106", 1),
        ("sum(offramp_busy_slots)", 0),
        ("sum(offramp_slots)", 32),
        ("sum(offramp_servers_down)", 0),
    ] {
        await_value(query, value.into());
    }
    assert_eq!(prometheus.query(count_series), series, "messages must not add series");

    // A problem, so that its panel has something to show.
    s.handler.reply(|_| Reply::status(500).header("Retry-After", "3600"));
    s.produce(102..103);
    let dashboard: Value = serde_json::from_str(&read("deploy/grafana/offramp.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels
        .filter(|panel| panel["type"] != "row")
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    for query in queries.map(|target| target["expr"].as_str().unwrap()) {
        let query = query.replace("$queue", "jobs").replace("$__rate_interval", "1h");
        s.until(&format!("a result of {query}"), || !prometheus.query(&query).is_empty());
    }

    let page = |target| curl(&[&format!("http://{target}/metrics")]).unwrap();
    let pages: String = targets.iter().map(page).collect();
    let samples: String =
        pages.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
    let served = names_in(&samples);
    for file in ["deploy/prometheus/alerts.yaml", "deploy/grafana/offramp.json"] {
        let text = read(file);
        assert_eq!(
            names_in(&text).difference(&served).next(),
            None,
            "{file} names what nothing serves"
        );
    }
    assert_eq!(names_in(&read("docs/observability.md")), served, "the manual, and what is served");
}

#[test]
fn a_process_without_its_server_is_alive_but_not_ready() {
    let s = Scenario::new();
    let addresses =
        ["ingestor", "prioritizer", "worker", "committer"].map(|name| listen(&s, name).0);
    // Without -f, which would drop the body of a 503.
    let await_page = |path: &str, text: &str| {
        for url in addresses.iter().map(|address| format!("http://{address}{path}")) {
            let page = || curl(&["--no-fail", "--write-out", "%{http_code}", &url]);
            s.until(&format!("{text:?} at {url}"), || {
                page().is_some_and(|page| page.contains(text))
            });
        }
    };
    await_page("/readyz", "ready\n200");
    s.redis.kill();
    await_page("/readyz", &format!("waiting for Redis at {}", s.redis.address()));
    await_page("/readyz", "\n503");
    await_page("/metrics", "offramp_servers_down{} 1");
    await_page("/healthz", "ok\n200");
    s.redis.start();
    await_page("/readyz", "ready\n200");
}

#[test]
fn the_alert_rules_pass_their_own_tests() {
    for arguments in [["test", "rules", "alerts.test.yaml"], ["check", "config", "prometheus.yml"]]
    {
        let mut promtool = command("promtool");
        promtool.current_dir(repository().join("deploy/prometheus")).args(arguments);
        Process::spawn("promtool", &mut promtool).wait().assert_code(0);
    }
    let (rules, tests) =
        (read("deploy/prometheus/alerts.yaml"), read("deploy/prometheus/alerts.test.yaml"));
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(alert) && read("docs/observability.md").contains(alert), "{alert}");
    }
}
