//! Two deployments that share a Redis and a queue's name by mistake.

use offramp_tests::{Kafka, QUEUE, Scenario};

/// The newcomer must be refused, by a difference that contains `named`.
fn check(owner: &Scenario, newcomer: &Scenario, named: &str) {
    newcomer.config.set("redis.url", owner.redis.url());
    let first = owner.run();
    owner.produce(0..10);
    owner.await_drained();

    let refused = newcomer.run();
    assert!(refused.await_log("another deployment").contains(named), "{}", refused.log());
    assert!(newcomer.await_problem("other_origin").mentions(named));
    newcomer.offramp(&["check"]).assert_code(1).assert_says(&[named, "redis.prefix"]);
    newcomer.offramp(&["pause", QUEUE]).assert_code(1).assert_says(&[named]);
    newcomer
        .offramp(&["seek", QUEUE, "--to-latest", "--yes"])
        .assert_code(1)
        .assert_says(&["is running"]);
    owner.produce(10..500);
    owner.await_drained();

    // The owner keeps its queue through a restart, and through a loss of Redis.
    first.stop();
    owner.await_problem("service_missing");
    owner.run();
    owner.produce(500..600);
    owner.await_drained();
    owner.redis.flush();
    owner.produce(600..700);
    owner.await_drained();
    assert!(owner.status().problems.iter().all(|problem| problem.severity != "error"));
    owner.handler.assert_each_once(0..700);
    assert_eq!(newcomer.handler.calls().len(), 0);
}

#[test]
fn one_with_another_group_is_refused() {
    let (owner, newcomer) = (Scenario::new(), Scenario::new());
    newcomer.set("topics", &*owner.topic);
    check(&owner, &newcomer, owner.group.name());
}

#[test]
fn one_with_other_topics_is_refused() {
    let (owner, newcomer) = (Scenario::new(), Scenario::new());
    newcomer.set("group", owner.group.name()).produce(0..10);
    check(&owner, &newcomer, &owner.topic);
}

#[test]
fn one_with_another_cluster_is_refused() {
    let (owner, kafka) = (Scenario::new(), Kafka::private(&[]));
    kafka.create_topic(&owner.topic, 1, &[]);
    let newcomer = Scenario::builder().kafka(kafka).topic(&owner.topic).build();
    newcomer.set("group", owner.group.name()).produce(0..10);
    check(&owner, &newcomer, "Kafka cluster");
}

#[test]
fn a_lone_worker_is_told_apart_by_its_deployments_name() {
    let (owner, newcomer) = (Scenario::new(), Scenario::new());
    owner.config.set("redis.deployment", "production");
    newcomer.config.set("redis.url", owner.redis.url());
    newcomer.config.set("redis.deployment", "staging");
    newcomer.set("group", owner.group.name()).set("topics", &*owner.topic);
    owner.produce(0..100);
    crate::common::stage(&owner, 100);
    assert!(newcomer.run_only("worker").await_log("another deployment").contains("production"));
    owner.run_only("worker");
    owner.await_drained();
    owner.handler.assert_each_once(0..100);
}
