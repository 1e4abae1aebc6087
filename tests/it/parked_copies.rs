//! Parked messages outlive their topic's retention, as copies in `<group>.parked`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use offramp_tests::{Call, Record, Reply, Scenario};

use crate::common::{
    act_on, await_next_commits, await_only_parked, epoch_ms, park_failures, seconds,
};

fn scenario() -> Scenario {
    Scenario::builder().topic_settings(&[("retention.ms", "3600000")]).build()
}

/// A record that has used up two thirds of its life.
fn aging(number: u64) -> Record {
    Record::numbered(number).timestamp_ms(epoch_ms(SystemTime::now() - seconds(40 * 60)))
}

/// How many copies compaction would leave.
fn copies(s: &Scenario) -> usize {
    let records = s.kafka.read(&format!("{}.parked", s.group.name()));
    let last = BTreeMap::from_iter(records.into_iter().map(|record| (record.key, record.value)));
    last.values().flatten().count()
}

#[test]
fn messages_whose_records_have_expired_run_once_when_due_in_order_and_with_their_ids() {
    let s = scenario();
    park_failures(&s);
    s.set("retry.on_failure", "hold");
    s.handler.reply(|call| match (call.number(), call.attempt()) {
        (1, 1) => Reply::status(500),
        (4, 1) => Reply::reject(),
        _ => Reply::ok(),
    });
    let due = epoch_ms(SystemTime::now() + seconds(25));
    let mut records = vec![aging(0).key("delayed").header("offramp-at", due.to_string())];
    records.extend((1..4).map(|number| aging(number).key("retrying").header("own", b"\0\xff")));
    records.extend([aging(4).key("held"), aging(5).key("held"), aging(6).key("finished")]);
    s.send(records.clone());
    s.run();
    s.until("the copies", || copies(&s) >= 6);
    await_next_commits(&s);
    s.kafka.delete_records(&s.topic, 0, 7);

    records.push(Record::numbered(7).key("retrying"));
    s.send(records[7..].to_vec());
    for _ in 0..2 {
        s.redis.flush();
        assert_eq!(s.await_problem("key_held").offset, Some(4));
        await_next_commits(&s);
    }
    assert!(epoch_ms(s.await_call_of(0).time) >= due);
    await_only_parked(&s, 6);
    act_on(&s, "retry", 1);
    act_on(&s, "retry", 4);
    s.await_drained();

    s.handler.assert_each_succeeded_once(0..8);
    s.handler.assert_key_order();
    s.handler.assert_last_values(&records);
    let told = |call: &Call| (call.id().to_owned(), call.offset(), call.record_headers());
    let retried = s.handler.calls_of(1);
    assert_eq!((told(&retried[1]), retried[1].attempt()), (told(&retried[0]), 2));
    assert!(s.status().problem("retention_loss").is_none());
    s.until("tombstones for the copies", || copies(&s) == 0);
}

#[test]
fn thousands_of_parked_messages_outlive_retention() {
    let s = scenario();
    park_failures(&s);
    let waiting_keys = || (0..16).step_by(2);
    s.handler.reply(move |call| {
        Reply::fail_if(waiting_keys().any(|first| first == call.number()) && call.attempt() == 1)
    });
    // The messages of those keys lie scattered among finished ones.
    let key = |number: u64| if number.is_multiple_of(2) { number % 16 } else { number }.to_string();
    let records = Vec::from_iter((0..10_000).map(|n| aging(n).key(key(n)).padded(2_000)));
    s.send(records.clone());
    s.run();
    await_only_parked(&s, 5_000);
    s.until("the copies", || copies(&s) == 5_000);
    await_next_commits(&s);
    s.kafka.delete_records(&s.topic, 0, 10_000);
    s.redis.flush();

    await_only_parked(&s, 5_000);
    for first in waiting_keys() {
        act_on(&s, "retry", first);
    }
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..10_000);
    s.handler.assert_key_order();
}

#[test]
fn without_keep_parked_they_expire_and_the_loss_is_reported() {
    let s = scenario();
    s.set("keep_parked", false);
    s.send([aging(0).header("offramp-delay", "2h"), aging(1)]);
    s.run();
    await_only_parked(&s, 1);
    (0..3).for_each(|_| await_next_commits(&s));
    assert_eq!(copies(&s), 0);
    s.kafka.delete_records(&s.topic, 0, 2);
    s.redis.flush();
    s.await_problem("retention_loss");
    s.await_drained();
    s.handler.assert_each_once([1]);
}

#[test]
fn earlier_copies_are_still_removed_once_keep_parked_is_off() {
    let s = scenario();
    s.send([aging(0).header("offramp-delay", "2h")]);
    let keeping = s.run();
    s.until("the copy", || copies(&s) == 1);
    keeping.stop();
    s.set("keep_parked", false).run();
    await_only_parked(&s, 1);
    act_on(&s, "retry", 0);
    s.until("its tombstone", || copies(&s) == 0);
}

#[test]
fn status_warns_before_retention_reaches_an_unread_backlog() {
    let s = scenario();
    s.run_until_drained();
    s.send((0..50).map(aging).chain((50..80).map(Record::numbered)));
    let problem = s.await_problem("retention_near");
    assert!(problem.mentions("50 unread") && problem.offset == Some(0), "{problem:?}");
    s.run_until_drained();
    s.await_no_problem("retention_near");
}
