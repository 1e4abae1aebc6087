//! The contract of the `pipe` handler, and its examples.

use offramp_tests::{Record, Scenario, is_alive, repository, wait};
use serde_json::{Value, json};

use crate::common::{all_odd_records, assert_emails_sent, assert_letters, record_of, send_emails};

/// Runs `script` for each line, with `$line`, `$value` and the function `reply OUTCOME [MORE]`.
fn pipe(s: &Scenario, script: &str) {
    let script = format!(
        r#"echo $$ >>started
        reply() {{ printf '{{"id":"%s","outcome":"%s"%s}}\n' "$id" "$1" "$2"; }}
        while IFS= read -r line; do
            printf '%s\n' "$line" >>lines
            id=${{line#*\"id\":\"}} value=${{line#*\"value\":\"}}
            id=${{id%%\"*}} value=${{value%%\"*}}
            {script}
        done
        echo $$ >>ended"#
    );
    let command = ["sh", "-c", &script.replace("${", "$${")];
    s.set("handler", json!({ "type": "pipe", "command": command })).set("concurrency", 1);
}

fn messages(s: &Scenario) -> Vec<Value> {
    s.lines("lines").iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn attempts_of(s: &Scenario, value: &str) -> Vec<u64> {
    let own = messages(s).into_iter().filter(|message| message["value"] == value);
    own.map(|message| message["attempt"].as_u64().unwrap()).collect()
}

#[test]
fn processes_stay_for_all_messages_whose_bytes_survive_and_see_the_end_of_their_input() {
    let s = Scenario::new();
    pipe(&s, "reply done");
    s.set("concurrency", 3);
    let records = all_odd_records();
    s.send(records.iter().map(|record| record.clone().timestamp_ms(1_767_225_600_000)));
    s.run_until_drained();

    let mut messages = messages(&s);
    messages.sort_by_key(|message| message["offset"].as_u64());
    assert_eq!(Vec::from_iter(messages.iter().map(record_of)), records);
    assert!(!s.lines("lines").concat().contains(['\u{85}', '\u{2028}', '\u{2029}']));
    let expected = json!({
        "id": messages[1]["id"], "topic": s.topic, "partition": 0, "offset": 1,
        "timestamp": 1_767_225_600_000_i64, "attempt": 1, "priority": "normal",
        "key": null, "value": "", "headers": [],
    });
    assert_eq!(messages[1], expected);
    assert_eq!([s.lines("started").len(), s.lines("ended").len()], [3, 3]);
}

#[test]
fn the_reply_decides_the_outcome_and_other_lines_are_logged() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 2);
    pipe(
        &s,
        r#"case $value in
        chatty) printf 'some chatter\n\377\n{"id":"%s"}\n{"id":"other","outcome":"reject"}\n' "$id"
            reply done; reply done ;;
        later) reply retry ',"after":"1h"' ;;
        *) reply "$value" ',"error":"mailbox full"' ;;
        esac"#,
    );
    s.send(["chatty", "done", "retry", "reject", "fine", "later"].map(Record::new));
    let run = s.run();
    s.await_committed(0, 5);
    s.await_status("one parked", |queue| queue.parked == 1);
    run.await_log("some chatter");
    assert_letters(
        &s,
        &[
            ("retry", "exhausted", "mailbox full"),
            ("reject", "rejected", "mailbox full"),
            ("fine", "exhausted", r#"not "fine""#),
        ],
    );
    let attempts = ["chatty", "done", "retry", "reject", "later"].map(|v| attempts_of(&s, v).len());
    assert_eq!((attempts, s.lines("started").len()), ([1, 1, 2, 1, 1], 1));
}

#[test]
fn a_process_that_dies_hangs_or_floods_costs_only_its_own_message() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 1).set("timeout", "4s");
    pipe(
        &s,
        r#"case $value in
        die) sleep 120 & echo $! >>orphans; echo last words >&2; exit 3 ;;
        hang) sleep 120 & echo $! >>orphans; wait ;;
        flood) cat /dev/zero ;;
        retire) reply done; sleep 0.2; exit ;;
        *) reply done ;;
        esac"#,
    );
    s.send(["die", "a", "hang", "b", "flood", "c", "retire", "d"].map(Record::new));
    s.run_until_drained();
    assert_letters(
        &s,
        &[
            ("die", "exhausted", "3) before it replied: last words"),
            ("hang", "exhausted", "timed out after 4s"),
            ("flood", "exhausted", "more than 1 MiB"),
        ],
    );
    assert_eq!(["a", "b", "c", "retire", "d"].map(|value| attempts_of(&s, value)), [[1]; 5]);
    assert_eq!(s.lines("orphans").len(), 2);
    for orphan in s.lines("orphans") {
        wait::until("the orphan's end", || !is_alive(orphan.parse().unwrap()));
    }
}

#[test]
fn a_command_that_cannot_start_up_spends_no_attempt() {
    let s = Scenario::new();
    let example = repository().join("examples/python/pipe_handler.py");
    let script = r#"[ -e mended ] || { echo no such module >&2; exit 1; }; exec python3 "$0""#;
    s.set("handler", json!({ "type": "pipe", "command": ["sh", "-c", script, example] }));
    s.set("retry.max_attempts", 1).set("concurrency", 1);
    // Larger than the pipe, so that writing it has to wait for the process.
    s.send([Record::new(r#"{"to":"ada"}"#).padded(900_000)]);
    s.run().await_log("before it read the message: no such module");
    std::fs::write(s.dir.join("mended"), "").unwrap();
    s.await_drained();
    assert_letters(&s, &[]);
}

#[test]
fn the_python_and_node_examples_work() {
    for (program, file) in
        [("python3", "python/pipe_handler.py"), ("node", "node/pipe-handler.mjs")]
    {
        let (s, example) = (Scenario::new(), repository().join("examples").join(file));
        s.set("handler", json!({ "type": "pipe", "command": [program, example] }));
        s.set("concurrency", 2);
        send_emails(&s);
        assert_emails_sent(&s, &s.run_until_drained().stderr);
    }
}
