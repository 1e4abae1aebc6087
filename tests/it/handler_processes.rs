//! What `exec` and `pipe` have in common: their processes' ends, environment and limits.

use offramp_tests::{Scenario, is_alive, wait};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

const KINDS: [&str; 2] = ["exec", "pipe"];

/// Runs the script for each message, and succeeds when it ends.
fn with_script(kind: &str, script: &str) -> Scenario {
    let script = match kind {
        "exec" => script.to_owned(),
        _ => format!(
            r#"while IFS= read -r line; do
                {script}
                id=${{line#*\"id\":\"}}
                printf '{{"id":"%s","outcome":"done"}}\n' "${{id%%\"*}}"
            done"#
        ),
    };
    let s = Scenario::new();
    s.exec(&script).set("handler.type", kind).set("concurrency", 2);
    s
}

fn await_ids(s: &Scenario, count: usize) -> Vec<u32> {
    s.until("the processes to start", || s.lines("ids").len() >= count);
    s.lines("ids").iter().map(|id| id.parse().unwrap()).collect()
}

#[test]
fn a_killed_worker_takes_its_handlers_whole_groups_along() {
    for kind in KINDS {
        let s = with_script(kind, "(trap '' TERM HUP IO; sleep 600) & echo $! >>ids; wait");
        s.produce(0..2);
        s.run_without_workers();
        for round in 1..=2 {
            let worker = s.run_only("worker");
            let ids = await_ids(&s, 2 * round);
            worker.kill();
            s.until("the orphans to end", || !ids.iter().copied().any(is_alive));
        }
    }
}

#[test]
fn all_of_a_cancelled_group_gets_its_grace() {
    for kind in KINDS {
        let s = with_script(
            kind,
            "(trap 'sleep 0.2; echo >>tidied; exit' TERM; sleep 600 & wait) & wait",
        );
        s.set("timeout", "1s").set("retry.max_attempts", 1);
        s.produce(0..1);
        s.run_until_drained();
        assert_eq!(s.lines("tidied").len(), 1, "{kind}");
    }
}

#[test]
fn what_a_command_leaves_running_ends_only_if_it_failed() {
    let s = with_script("exec", "sleep 600 >/dev/null 2>&1 & echo $! >>ids; exit $(cat)");
    s.set("retry.max_attempts", 1);
    s.produce_keyed(0..2, 1);
    s.run_until_drained();
    let ids = await_ids(&s, 2);
    let alive = [ids[0], ids[1]].map(is_alive);
    signal(ids[0], Signal::KILL);
    assert_eq!(alive, [true, false]);
}

fn signal(id: u32, signal: Signal) {
    kill_process(Pid::from_raw(id as i32).unwrap(), signal).unwrap();
}

#[test]
fn jobs_that_are_stopped_together_with_offramp_spend_no_attempt() {
    for kind in KINDS {
        let s = with_script(kind, "[ -e again ] || { echo $$ >>ids; exec sleep 600; }");
        s.set("retry.max_attempts", 1);
        s.produce(0..2);
        let offramp = s.run();
        await_ids(&s, 2).into_iter().for_each(|id| signal(id, Signal::TERM));
        offramp.stop();
        std::fs::write(s.dir.join("again"), "").unwrap();
        s.run_until_drained().assert_says(&["2 done"]);
        assert_eq!(s.dead_letters(), [], "{kind}");
    }
}

#[test]
fn a_handler_gets_none_of_offramps_secrets_unless_it_asks() {
    for kind in KINDS {
        let s = with_script(kind, "env >env");
        s.config.set("console", json!({ "token": "${TOKEN}" }));
        s.config.set(
            "kafka.properties",
            json!({ "client.id": "${KAFKA_SECRET}", "client.rack": "${SHARED}" }),
        );
        s.set("handler.env", json!({ "SHARED": "${SHARED}", "Mode": "quick" }));
        s.produce(0..1);
        let start = |services| {
            let mut command = s.command("offramp");
            command.args(["run", "--only", services]).env("OFFRAMP_REDIS__URL", s.redis.url());
            command.env("OFFRAMP_KAFKA__PROPERTIES__SASL_PASSWORD", "hunter2");
            s.spawn(
                command
                    .envs(["TOKEN", "KAFKA_SECRET"].map(|name| (name, "hunter2")))
                    .envs([("SHARED", "a"), ("OWN", "b")]),
            )
        };
        // The worker never expands Kafka's settings, nor the console's.
        start("ingestor,prioritizer,committer");
        start("worker");
        s.await_drained();
        let env = s.lines("env");
        assert!(
            !env.iter().any(|line| line.contains("hunter2") || line.contains("redis://")),
            "{env:?}"
        );
        assert!(
            ["SHARED=a", "OWN=b", "Mode=quick"]
                .iter()
                .all(|own| env.iter().any(|line| line == own))
        );
    }
}

#[test]
fn too_few_open_files_are_raised_or_refused_and_cost_no_message() {
    let s = with_script("exec", "echo $$ >>ids; flock --shared lock true");
    s.set("concurrency", 300).set("delivery", "at-most-once").set("lease", "15s");
    s.produce(0..300);
    let refusal = s.shell(r#"ulimit -n 512; exec "$0" run"#).wait();
    refusal.assert_code(2).assert_says(&["concurrency", "open files", "512"]);

    let lock = std::fs::File::create(s.dir.join("lock")).unwrap();
    lock.lock().unwrap();
    let offramp = s.shell(r#"ulimit -Sn 512; exec "$0" run --until-drained"#);
    await_ids(&s, 300);
    lock.unlock().unwrap();
    offramp.wait().assert_code(0).assert_says(&["300 done, 0 dead letters"]);
}

#[test]
fn work_goes_on_while_nobody_reads_standard_error() {
    let s = with_script("exec", "yes 'a line of the log' | head -n 5000 >&2");
    s.produce(0..30);
    let port = offramp_tests::free_port();
    let script = format!(r#"mkfifo log; exec "$0" run --listen 127.0.0.1:{port} 2<>log"#);
    let offramp = s.shell(&script);
    s.await_drained();
    let metrics = offramp_tests::curl(&[&format!("http://127.0.0.1:{port}/metrics")]).unwrap();
    let dropped =
        metrics.lines().find_map(|line| line.strip_prefix("offramp_log_lines_dropped_total"));
    assert!(dropped.unwrap().rsplit(' ').next().unwrap().parse::<u64>().unwrap() > 100_000);

    s.shell("exec cat log >read");
    wait::until("the count to be logged", || {
        s.lines("read").iter().any(|line| line.contains("lines were dropped"))
    });
    offramp.stop();
}
