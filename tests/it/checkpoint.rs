//! The checkpoint in `<group>.state`: a loss of Redis loses no finished work and no decision.

use offramp_tests::{Call, QUEUE, ReplicatedKafka, Reply, Scenario};

use crate::common::{
    act_on, await_next_commits, await_only_parked, park_failures, seconds, with_random_keys,
};

/// Every tenth message fails and waits, which leaves more unfinished ranges than a commit can list.
fn scatter(s: &Scenario, count: u64) {
    park_failures(s);
    s.handler.reply(|call| Reply::fail_if(call.number() % 10 == 0 && call.attempt() == 1));
    s.produce(0..count);
}

/// Runs `pause` or `resume`, which must say nothing of a change that Kafka lacks.
#[track_caller]
pub fn decide(s: &Scenario, verb: &str, scope: &[&str]) {
    s.until(&format!("a {verb} that Kafka has"), || {
        let output = s.offramp(&[&[verb, QUEUE], scope].concat());
        !output.assert_code(0).text().contains("Kafka does not have")
    });
}

#[test]
fn scattered_finished_messages_stay_finished_however_often_redis_is_lost() {
    let s = Scenario::new();
    s.set("max_staged", "64KiB");
    scatter(&s, 20_000);
    let [ingestor, ..] = s.run_apart();
    await_only_parked(&s, 2_000);
    await_next_commits(&s);

    s.redis.flush();
    await_only_parked(&s, 2_000);
    s.redis.flush();
    s.until("the recovery to begin", || !s.redis.keys("*:batch:*").is_empty());
    ingestor.freeze();
    await_next_commits(&s);
    s.redis.flush();
    ingestor.thaw();
    await_only_parked(&s, 2_000);
    s.handler.assert_each_once(0..20_000);
    assert_eq!(s.committed(0), Some(0));

    act_on(&s, "retry", 0);
    s.await_committed(0, 10);
    assert_eq!(s.handler.calls_of(0)[1].attempt(), 2);
}

#[test]
fn a_queue_whose_commits_say_everything_has_no_state_topic() {
    let s = Scenario::new();
    s.produce(0..100);
    s.run_until_drained();
    assert_eq!(s.kafka.partitions(&s.state_topic()), 0);
}

#[test]
fn pauses_stay_and_lifted_ones_stay_lifted() {
    let s = Scenario::with_partitions(2);
    s.run();
    s.await_committed(1, 0);
    decide(&s, "pause", &[]);
    s.redis.flush();
    s.produce(0..100);
    s.await_status("a paused queue with a worker and work", |queue| {
        queue.paused && queue.workers == 1 && queue.ready == 100
    });
    await_next_commits(&s);
    s.handler.assert_each_once([]);

    decide(&s, "resume", &[]);
    s.await_drained();
    decide(&s, "pause", &["--partition", "1"]);
    s.redis.flush();
    s.produce(100..200);
    s.await_committed(0, 100);
    assert_eq!(s.await_problem("paused").partition, Some(1));
    s.handler.assert_each_once((0..100).chain((100..200).step_by(2)));

    decide(&s, "resume", &["--partition", "1"]);
    s.await_drained();
    s.redis.flush();
    s.produce(200..300);
    s.await_drained();
    s.handler.assert_each_once(0..300);
}

#[test]
fn a_pause_that_kafka_lacks_says_so_and_is_saved_later() {
    let s = Scenario::new();
    s.run_until_drained();
    s.offramp(&["pause", QUEUE]).assert_code(0).assert_says(&["a loss of Redis would undo it"]);
    s.run();
    await_next_commits(&s);
    s.redis.flush();
    s.await_status("the pause again", |queue| queue.paused);
}

#[test]
fn a_hold_an_attempt_and_its_due_time_stay() {
    let s = Scenario::new();
    s.set("retry.on_failure", "hold");
    s.handler.reply(|call| match (call.number(), call.attempt()) {
        (0, 1) => Reply::reject(),
        (2, 1 | 2) => Reply::status(500),
        (2, 3) => Reply::status(500).header("Retry-After", "20"),
        _ => Reply::ok(),
    });
    s.produce_with(0..6, |record| {
        let key = (record.number() / 2).to_string();
        record.key(key)
    });
    s.run();
    s.until("a third attempt", || s.handler.calls_of(2).len() == 3);
    for _ in 0..2 {
        s.await_problem("key_held");
        await_next_commits(&s);
        s.redis.flush();
    }

    s.await_call_of(3);
    let calls = s.handler.calls_of(2);
    assert_eq!(Vec::from_iter(calls.iter().map(Call::attempt)), [1, 2, 3, 4]);
    assert!(calls[3].time >= calls[2].time + seconds(20));
    assert_eq!(s.await_problem("key_held").offset, Some(0));
    assert_eq!([0, 1].map(|number| s.handler.calls_of(number).len()), [1, 0]);
    act_on(&s, "retry", 0);
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..6);
    s.handler.assert_key_order();
}

/// Writes what a committer would that was frozen just before its writes, and woke much later.
#[test]
fn the_late_writes_of_a_replaced_committer_undo_nothing() {
    for delivery in ["at-least-once", "at-most-once"] {
        let s = Scenario::new();
        s.set("delivery", delivery);
        let records = with_random_keys(0..600, 50);
        s.send(records[..200].to_vec());
        let first = s.run();
        s.await_successes(200);
        decide(&s, "pause", &[]);
        decide(&s, "resume", &[]);
        first.stop();
        let (commit, state) =
            (s.group.commit_of(&s.topic, 0).unwrap(), s.kafka.read(&s.state_topic()));

        s.send(records[200..400].to_vec());
        let second = s.run();
        s.await_successes(400);
        decide(&s, "pause", &[]);
        second.stop();
        s.send_to(&s.state_topic(), state.into_iter().rfind(|record| record.value.is_some()));
        s.group.commit_with_metadata(&s.topic, 0, &commit);
        s.redis.flush();

        s.send(records[400..].to_vec());
        s.run();
        s.await_status("the pause", |queue| queue.paused && queue.unread == Some(0));
        decide(&s, "resume", &[]);
        s.await_successes(600);
        await_only_parked(&s, 0);
        s.handler.assert_each_once(0..600);
        s.handler.assert_last_values(&records);
    }
}

#[test]
fn committers_that_are_frozen_in_turn_leave_no_key_stale_and_no_pause_undone() {
    let s = Scenario::with_partitions(2);
    s.set("settle", "1s");
    s.handler.reply(|call| Reply::fail_if(call.number() % 20 == 0 && call.attempt() < 3));
    let records = with_random_keys(0..4_000, 300);
    s.run_only("ingestor,prioritizer,worker");
    let mut active = s.run_only("committer");
    for (round, records) in (0..).zip(records.chunks(1_000)) {
        s.send(records.to_vec());
        s.await_successes(round * 1_000 + 300);
        active.freeze();
        let next = s.run_only("committer");
        decide(&s, "pause", &[]);
        active.thaw();
        s.redis.flush();
        s.await_status("the pause", |queue| queue.paused);
        decide(&s, "resume", &[]);
        std::mem::replace(&mut active, next).stop();
    }
    s.await_drained();
    s.handler.assert_none_lost(0..4_000);
    s.handler.assert_last_values(&records);
}

#[test]
fn a_state_topic_that_is_deleted_or_refuses_writes_is_named_and_written_again() {
    let s = Scenario::new();
    scatter(&s, 10_000);
    s.run();
    await_only_parked(&s, 1_000);
    await_next_commits(&s);

    s.kafka.delete_topic(&s.state_topic());
    assert!(s.await_problem("checkpoint_lost").mentions("written again from Redis"));
    s.until("the topic again", || !s.kafka.read(&s.state_topic()).is_empty());

    let compacted = ("cleanup.policy", "compact");
    s.kafka.configure_topic(&s.state_topic(), &[compacted, ("max.message.bytes", "1")]);
    await_next_commits(&s);
    s.produce(10_000..12_000);
    assert!(s.await_problem("checkpoint_failing").mentions(&s.state_topic()));
    await_only_parked(&s, 1_200);
    s.kafka.configure_topic(&s.state_topic(), &[compacted]);
    s.await_no_problem("checkpoint_failing");
    await_next_commits(&s);

    s.redis.flush();
    await_only_parked(&s, 1_200);
    s.handler.assert_each_once(0..12_000);
}

#[test]
#[ignore = "it starts three brokers"]
fn the_queue_waits_for_a_checkpoint_whose_broker_is_down() {
    let cluster = ReplicatedKafka::new();
    let s = Scenario::builder().kafka(cluster.kafka.clone()).build();
    let settings = [("cleanup.policy", "compact"), ("min.insync.replicas", "1")];
    s.kafka.create_replicated_topic(&s.state_topic(), (1, 1), &settings);
    let broker = &cluster.brokers[cluster.leader(&s.state_topic())];
    scatter(&s, 10_000);
    let first = s.run();
    await_only_parked(&s, 1_000);
    first.stop();

    broker.kill();
    s.redis.flush();
    s.produce(10_001..10_002);
    s.run();
    assert!(s.await_problem("checkpoint_unavailable").mentions(&s.state_topic()));
    s.handler.assert_each_once(0..10_000);
    broker.start();
    s.await_call_of(10_001);
    await_only_parked(&s, 1_000);
    s.handler.assert_each_once((0..10_000).chain([10_001]));
}

#[test]
fn a_process_that_is_too_old_for_the_queue_says_so_and_takes_no_part() {
    let s = Scenario::new();
    s.produce(0..10);
    let processes = s.run_apart();
    s.await_drained();
    s.redis.query::<()>(&["HSET", &format!("offramp:{{{QUEUE}}}:owner"), "format", "3"]);
    processes.iter().for_each(|process| drop(process.await_log("too old")));
    s.produce(10..20);
    s.until("no lease", || s.redis.keys("*:v2:lease:*").is_empty());
    s.offramp(&["pause", QUEUE]).assert_code(1).assert_says(&["format 3"]);
    s.handler.assert_each_once(0..10);
}
