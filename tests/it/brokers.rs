//! Replicated brokers, and Kafka's two group protocols.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use offramp_tests::{Kafka, Record, ReplicatedKafka, Reply, Scenario, wait};
use serde_json::json;

#[test]
fn ingestors_share_and_take_over_partitions_under_the_consumer_protocol() {
    let s = Scenario::with_partitions(4);
    s.config.set("kafka.properties", json!({ "group.protocol": "consumer" }));
    s.set("order", "key");
    s.offramp(&["check"]).assert_code(0);
    s.run_only("prioritizer,worker,committer");
    let [first, second] = [(); 2].map(|()| s.run_only("ingestor"));
    s.produce_keyed(0..400, 20);
    first.await_log("partitions=2");
    second.await_log("partitions=2");
    assert_eq!(protocol_of(&s.kafka, s.ingest_group().name(), &s), "consumer");
    s.await_drained();

    first.stop();
    s.produce_keyed(400..800, 20);
    s.await_drained();
    s.handler.assert_each_once(0..800);
    s.handler.assert_key_order();
}

/// As Kafka's own tool has it.
fn protocol_of(kafka: &Kafka, group: &str, s: &Scenario) -> String {
    let mut tool = kafka.tool("consumer.group.ConsumerGroupCommand");
    let list = s.spawn(tool.args(["--list", "--type"])).wait().stdout;
    let row = list.lines().find(|row| row.starts_with(group)).expect("the group is listed");
    row.split_whitespace().nth(1).unwrap().to_lowercase()
}

#[test]
#[ignore = "it starts three brokers"]
fn the_loss_of_a_leader_that_is_also_the_coordinator_loses_and_repeats_nothing() {
    let cluster = ReplicatedKafka::new();
    let protocols = ["classic", "consumer"].map(|protocol| {
        let s = Scenario::builder().kafka(cluster.kafka.clone()).partitions(6).build();
        s.config.set("kafka.properties", json!({ "group.protocol": protocol }));
        s.set("order", "key").set("retry.on_failure", "dead-letter").set("lease", "10s");
        s.handler
            .reply(|call| if call.number() % 100 == 0 { Reply::reject() } else { Reply::ok() });
        s.run();
        s.run_only("ingestor");
        s
    });
    let victim = cluster.coordinator();
    assert!(protocols.iter().all(|s| cluster.leaders(&s.topic).contains(&victim)));
    let commits = |s: &Scenario| Vec::from_iter((0..6).map(|partition| s.committed(partition)));
    let await_progress = || {
        for s in &protocols {
            let ends = s.kafka.ends(&s.topic);
            wait::within(wait::patience() * 2, "every commit to pass what is there now", || {
                commits(s).iter().zip(&ends).all(|(commit, end)| *commit > Some(*end)).then_some(())
            });
        }
    };

    let enough = AtomicBool::new(false);
    let sent = thread::scope(|scope| {
        let load = scope.spawn(|| {
            let producer = cluster.kafka.producer(&[("enable.idempotence", "true")]);
            let (mut sent, deadline) = (0, Instant::now() + wait::patience() * 5);
            while !enough.load(Ordering::Relaxed) && Instant::now() < deadline {
                // On a slow machine a steady rate would outrun the handlers for good.
                if protocols.iter().any(|s| sent > 500 + s.handler.count(|_| true) as u64) {
                    thread::sleep(Duration::from_millis(50));
                    continue;
                }
                // Those that are rejected never succeed, so each has a key to itself.
                let key =
                    if sent % 100 == 0 { format!("bad{sent}") } else { format!("k{}", sent % 60) };
                let record = Record::numbered(sent).key(key);
                protocols.iter().for_each(|s| producer.enqueue(&s.topic, &record));
                sent += 1;
                thread::sleep(Duration::from_millis(5));
            }
            producer.flush();
            sent
        });
        await_progress();
        cluster.brokers[victim].kill();
        await_progress();
        cluster.brokers[victim].start();
        await_progress();
        enough.store(true, Ordering::Relaxed);
        load.join().unwrap()
    });
    for s in &protocols {
        s.await_drained();
        s.handler.assert_each_once(0..sent);
        s.handler.assert_key_order();
        // A letter whose confirmation was lost with the broker may be written again.
        let letters =
            s.dead_letters().iter().map(Record::number).collect::<std::collections::BTreeSet<_>>();
        assert_eq!(letters, (0..sent).step_by(100).collect());
    }
}

#[test]
fn the_old_end_of_a_replaced_leader_is_not_taken_for_truncation() {
    let (kafka, proxy) = Kafka::behind_proxy();
    let s = Scenario::builder().kafka(kafka).build();
    // A restart of the broker begins a new leader epoch.
    s.kafka.stop();
    s.kafka.start();
    s.set("retry.backoff", "1h").set("retry.max_backoff", "1h");
    s.handler.reply(|call| Reply::fail_if(call.number() == 5));
    s.produce(0..20);
    s.run_only("ingestor,prioritizer,worker");
    let committer = s.run_only("committer");
    s.await_successes(19);
    s.await_committed(0, 5);

    // An answer to ListOffsets has a timestamp, the offset and the leader's epoch.
    let answer = |end: i64, epoch: i32| {
        [&(-1_i64).to_be_bytes()[..], &end.to_be_bytes(), &epoch.to_be_bytes()].concat()
    };
    proxy.rewrite((1..5).map(|epoch| (answer(20, epoch), answer(10, 0))).collect());
    let await_old_answers = || {
        let before = proxy.rewritten();
        s.until("three answers of the old leader", || proxy.rewritten() >= before + 3);
    };
    await_old_answers();
    committer.stop();
    s.run_only("committer");
    await_old_answers();
    proxy.rewrite(Vec::new());
    s.produce(20..21);
    s.await_call_of(20);
    s.handler.assert_each_once(0..21);
    assert!(s.status().problem("topic_recreated").is_none());
}
