//! The contract of the `exec` handler.

use std::fs;

use offramp_tests::{Record, Scenario, is_alive, wait};
use serde_json::json;

use crate::common::{odd_headers, odd_records};

#[test]
fn a_process_gets_the_value_and_its_variables_and_its_output_is_passed_through() {
    let s = Scenario::with_partitions(2);
    s.exec("cat >value; env >variables; echo to-stdout; echo to-stderr >&2");
    s.send([Record::new("two\nlines").key("zoë $(id)").partition(1)]);
    let output = s.run_until_drained();
    assert!(output.stdout.contains("to-stdout") && output.stderr.contains("to-stderr"));
    assert_eq!(fs::read_to_string(s.dir.join("value")).unwrap(), "two\nlines");

    let variables = s.lines("variables");
    let topic = format!("TOPIC={}", s.topic);
    for expected in [&topic, "PARTITION=1", "OFFSET=0", "KEY=zoë $(id)", "ATTEMPT=1"] {
        assert!(variables.contains(&format!("MESSAGE_{expected}")), "no MESSAGE_{expected}");
    }
    assert!(variables.iter().any(|line| line.strip_prefix("MESSAGE_ID=") > Some("")));
}

#[test]
fn no_shell_reads_the_command() {
    let s = Scenario::new();
    s.set("handler", json!({ "type": "exec", "command": ["echo", "$MESSAGE_OFFSET; * `id`"] }));
    s.produce(0..1);
    assert!(s.run_until_drained().stdout.contains("$MESSAGE_OFFSET; * `id`"));
}

#[test]
fn null_empty_and_binary_stay_distinct() {
    let s = Scenario::new();
    s.exec(
        r#"cat >"value.$MESSAGE_OFFSET"
        echo "${MESSAGE_KEY-unset},${MESSAGE_KEY_BASE64-unset},${MESSAGE_TOMBSTONE-unset}" \
            >"variables.$MESSAGE_OFFSET""#,
    );
    let mut records = odd_records();
    records.push(odd_headers(9));
    s.send(records.clone());
    s.run_until_drained();

    for (offset, record) in records.into_iter().enumerate() {
        let key = match record.key.as_deref() {
            None => "unset,unset",
            Some([]) => ",unset",
            Some(_) => "unset,AP8NCiUrIIA=",
        };
        let tombstone = if record.value.is_none() { "true" } else { "unset" };
        assert_eq!(s.lines(&format!("variables.{offset}")), [format!("{key},{tombstone}")]);
        let value = fs::read(s.dir.join(format!("value.{offset}"))).unwrap();
        assert_eq!(value, record.value.unwrap_or_default());
    }
}

#[test]
fn the_exit_status_decides_the_outcome() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 2);
    s.exec(r#"n=$(cat); echo "$MESSAGE_ATTEMPT" >>"runs.$n"; echo "trouble $n" >&2; exit "$n""#);
    s.send([0, 1, 65].map(Record::numbered));
    s.run_until_drained();
    assert_eq!([0, 1, 65].map(|n| s.lines(&format!("runs.{n}")).join(",")), ["1", "1,2", "1"]);

    let mut letters = s.dead_letters();
    letters.sort_by_key(Record::number);
    let reasons: Vec<_> = letters.iter().map(|l| l.header_text("offramp-reason")).collect();
    assert_eq!(reasons, ["exhausted", "rejected"]);
    assert!(letters[1].header_text("offramp-error").contains("trouble 65"));
}

#[test]
fn exit_75_is_busy_and_spends_no_attempt() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 1);
    s.exec(r#"echo "$MESSAGE_ATTEMPT" >>runs; [ "$(wc -l <runs)" -ge 3 ] || exit 75"#);
    s.produce(0..1);
    s.run_until_drained();
    assert_eq!(s.lines("runs"), ["1", "1", "1"]);
    assert_eq!(s.status().dead_total, 0);
}

#[test]
fn a_process_may_leave_a_large_value_unread() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 1).exec("exit 0");
    s.send([Record::numbered(0).padded(500_000)]);
    s.run_until_drained();
    assert_eq!(s.status().done_total, 1);
}

#[test]
fn a_timeout_sends_sigterm_and_then_sigkill_to_the_whole_group() {
    let s = Scenario::new();
    s.set("timeout", "2s").set("retry.max_attempts", 1);
    s.exec(
        r#"(trap '' TERM; exec sleep 120) &
        echo $! >grandchild
        trap 'echo TERM >signal' TERM
        wait; wait"#,
    );
    s.produce(0..1);
    s.run();
    s.await_drained();
    assert_eq!(s.lines("signal"), ["TERM"]);
    let grandchild = s.lines("grandchild")[0].parse().unwrap();
    wait::until("the grandchild's end", || !is_alive(grandchild));
    assert_eq!(s.dead_letters()[0].header_text("offramp-reason"), "exhausted");
}

#[test]
fn a_shutdown_leaves_no_process_behind() {
    let s = Scenario::new();
    s.set("shutdown_timeout", "1s").exec("echo $$ >child; exec sleep 120");
    s.produce(0..1);
    let run = s.run();
    let child = s.await_some("the child", || s.lines("child").first()?.parse().ok());
    run.stop();
    wait::until("the child's end", || !is_alive(child));
    assert_eq!(s.committed(0), Some(0));
}
