//! Ingestors that come and go, and services that lose their role without knowing it.

use offramp_tests::{Process, Reply, Scenario, wait};
use serde_json::json;

use crate::common::{produce_bulky, seconds};

#[test]
fn offsets_reach_the_end_with_the_ingestor_restarted_or_down() {
    let s = Scenario::with_partitions(2);
    let gate = s.handler.hold(|call| call.number() >= 150);
    s.produce(0..100);
    let [ingestor, ..] = s.run_apart();
    s.await_calls(50);
    ingestor.stop();

    let ingestor = s.run_only("ingestor");
    s.produce(100..200);
    s.await_status("nothing unread", |queue| queue.unread == Some(0));
    ingestor.stop();
    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..200);
}

#[test]
fn no_commit_passes_an_open_call_while_ingestors_come_and_go() {
    churn_ingestors(&Scenario::with_partitions(4));
}

#[test]
fn key_order_holds_while_ingestors_come_and_go() {
    let s = Scenario::with_partitions(4);
    s.set("order", "key");
    churn_ingestors(&s);
    s.handler.assert_key_order();
}

/// Holds one call open, and starts, stops and kills ingestors while messages arrive.
fn churn_ingestors(s: &Scenario) {
    const ROUND: u64 = 200;
    const KEYS: u64 = 20;
    let gate = s.handler.hold(|call| call.number() == 5);
    s.run_only("prioritizer,worker,committer");
    let first = s.run_only("ingestor");
    s.produce_keyed(0..ROUND, KEYS);
    let held = s.await_call_of(5);

    let mut produced = ROUND;
    let mut carry_on_with = |ingestors: usize| {
        s.produce_keyed(produced..produced + ROUND, KEYS);
        produced += ROUND;
        s.ingest_group().await_members(ingestors);
        // Under key order, the rest of the held key waits.
        s.await_successes((produced - produced / KEYS) as usize);
        assert!(s.committed(held.partition()) <= Some(held.offset()));
    };
    let second = s.run_only("ingestor");
    carry_on_with(2);
    first.stop();
    carry_on_with(1);
    s.run_only("ingestor");
    carry_on_with(2);
    second.kill();
    carry_on_with(1);

    s.await_committed(held.partition(), held.offset());
    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..produced);
}

#[test]
fn services_that_thaw_after_others_took_over_do_no_harm() {
    const ROLES: [&str; 3] = ["ingestor", "prioritizer", "committer"];
    let s = Scenario::with_partitions(2);
    s.handler.reply(|_| Reply::ok().after_ms(20));
    s.run_only("worker");
    let sleepers = ROLES.map(|role| s.run_only(role));
    s.produce(0..500);
    s.await_calls(100);
    sleepers.iter().for_each(Process::freeze);

    // The frozen ingestor's sockets fill with records that its successor stages too.
    s.produce(500..1_000);
    let successors = ROLES.map(|role| s.run_only(role));
    s.await_drained();
    sleepers.iter().for_each(Process::thaw);
    s.produce(1_000..1_200);
    s.ingest_group().await_members(2);
    s.await_drained();

    successors.iter().for_each(Process::stop);
    s.produce(1_200..1_400);
    s.await_drained();
    s.handler.assert_each_once(0..1_400);
    assert_eq!(s.status().done_total, 1_400);
}

#[test]
fn an_ingestor_stays_in_its_group_while_staging_is_full() {
    let s = Scenario::with_partitions(2);
    s.config.set("kafka.properties", json!({ "max.poll.interval.ms": "6000" }));
    s.set("max_staged", "1MiB");
    produce_bulky(&s, 0..1_500);
    s.run_without_workers();
    s.await_problem("staging_full");

    let ingestors = s.ingest_group();
    let members = Some(ingestors.await_members(1));
    wait::throughout(seconds(8), "the ingestor is a member", || ingestors.members() == members);
    let extra = s.run_only("ingestor");
    ingestors.await_members(2);
    extra.stop();
    ingestors.await_members(1);

    s.run_only("worker");
    s.await_drained();
    s.handler.assert_each_once(0..1_500);
}

#[test]
fn several_copies_of_every_service_share_the_work() {
    let s = Scenario::with_partitions(4);
    s.set("ingest_group", format!("{}-readers", s.group.name()));
    s.run();
    s.run();
    s.kafka.group(&format!("{}-readers", s.group.name())).await_members(2);
    assert_eq!(s.group.members(), Some(Vec::new()));
    s.produce(0..1_000);
    s.await_drained();
    s.handler.assert_each_once(0..1_000);
    s.await_status("two workers", |queue| queue.workers == 2);
}
