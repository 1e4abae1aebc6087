//! Messages that are not due yet.

use std::time::SystemTime;

use offramp_tests::{Process, Record, Scenario};

use crate::common::epoch_ms;

fn now_ms() -> i64 {
    epoch_ms(SystemTime::now())
}

#[track_caller]
fn assert_ran_once_when_due(s: &Scenario, number: u64, due_ms: i64) {
    let [call] = &s.handler.calls_of(number)[..] else { panic!("{number} did not run once") };
    let early_ms = due_ms - epoch_ms(call.time);
    assert!(early_ms <= 0, "{number} ran {early_ms} ms early");
    assert_eq!(call.attempt(), 1);
}

#[test]
fn a_queues_delay_applies_to_every_message() {
    let s = Scenario::new();
    s.set("delay", "3s");
    s.run();
    s.await_committed(0, 0);
    let sent = now_ms();
    s.produce_with(0..10, |record| record.timestamp_ms(sent));
    s.await_drained();
    (0..10).for_each(|number| assert_ran_once_when_due(&s, number, sent + 3_000));
}

#[test]
fn a_header_delays_one_message() {
    let s = Scenario::new();
    s.run();
    s.await_committed(0, 0);
    let sent = now_ms();
    let rfc_3339 = jiff::Timestamp::from_millisecond(sent + 3_000).unwrap();
    s.send([
        Record::numbered(0).timestamp_ms(sent).header("offramp-delay", "2s"),
        Record::numbered(1).header("offramp-at", rfc_3339.to_string()),
        Record::numbered(2).header("offramp-at", (sent + 2_500).to_string()),
    ]);
    s.await_drained();
    for (number, delay_ms) in [(0, 2_000), (1, 3_000), (2, 2_500)] {
        assert_ran_once_when_due(&s, number, sent + delay_ms);
    }
}

#[test]
fn a_delay_counts_from_the_timestamp_or_from_now_whichever_is_earlier() {
    const MINUTE_MS: i64 = 60_000;
    let s = Scenario::new();
    let sent = now_ms();
    s.send([
        Record::numbered(0).timestamp_ms(sent - 60 * MINUTE_MS).header("offramp-delay", "1h"),
        Record::numbered(1).timestamp_ms(sent + 30 * MINUTE_MS).header("offramp-delay", "2s"),
        Record::numbered(2).header("offramp-at", "2001-01-01T00:00:00+01:00"),
    ]);
    s.run_until_drained();
    s.handler.assert_each_once(0..3);
    assert_ran_once_when_due(&s, 1, sent + 2_000);
}

#[test]
fn a_delayed_message_holds_only_the_commit() {
    let s = Scenario::new();
    s.send([Record::numbered(0), Record::numbered(1).header("offramp-delay", "1h")]);
    s.produce(2..100);
    s.run();
    s.await_status("the rest done", |queue| (queue.done_total, queue.parked) == (99, 1));
    s.await_committed(0, 1);
    assert!(s.handler.calls_of(1).is_empty());
}

#[test]
fn an_unreadable_delay_makes_a_dead_letter() {
    let s = Scenario::new();
    s.send([
        Record::numbered(0).header("offramp-delay", "soon"),
        Record::numbered(1).header("offramp-at", b"\xff"),
        Record::numbered(2),
    ]);
    s.run_until_drained();
    s.handler.assert_each_once([2]);
    let mut letters = s.dead_letters();
    letters.sort_by_key(Record::number);
    assert_eq!(letters.len(), 2);
    for (letter, header) in letters.iter().zip(["offramp-delay", "offramp-at"]) {
        assert_eq!(letter.header_text("offramp-reason"), "invalid");
        assert!(letter.header_text("offramp-error").contains(header), "{letter:?}");
    }
}

#[test]
fn a_delay_outlasts_leases_and_a_crash_of_every_service() {
    let s = Scenario::new();
    let processes = s.run_apart();
    s.await_committed(0, 0);
    let sent = now_ms();
    s.send([Record::numbered(0).timestamp_ms(sent).header("offramp-delay", "10s")]);
    s.await_status("one parked", |queue| queue.parked == 1);
    processes.iter().for_each(Process::kill);
    s.run_apart();
    s.await_drained();
    assert_ran_once_when_due(&s, 0, sent + 10_000);
}
