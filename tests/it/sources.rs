//! Which topics and partitions a queue reads, and several queues side by side.

use offramp_tests::{QUEUE, Record, Scenario};
use serde_json::json;

#[test]
fn a_queue_reads_a_list_of_topics() {
    let s = Scenario::new();
    let other = s.add_topic(1);
    s.set("topics", json!([s.topic, other]));
    s.produce(0..20);
    s.send_to(&other, (20..50).map(Record::numbered));
    s.run_until_drained();
    s.handler.assert_each_once(0..50);
    assert_eq!(s.handler.count(|call| call.topic() == other), 30);
    assert_eq!((s.committed(0), s.group.committed(&other, 0)), (Some(20), Some(30)));
}

#[test]
fn a_pattern_finds_later_topics_and_reads_them_from_their_beginning() {
    let s = Scenario::new();
    let (later, unrelated) = (format!("{}-later", s.topic), s.add_topic(1));
    s.set("topics", json!([format!("^{}.*", s.topic)])).set("start", "latest");
    s.produce(0..10);
    s.send_to(&unrelated, [Record::numbered(99)]);
    s.run();
    s.await_committed(0, 10);

    s.kafka.create_topic(&later, 1, &[]);
    s.send_to(&later, (10..20).map(Record::numbered));
    s.await_drained_by(&s.group, &later);
    s.handler.assert_each_once(10..20);
    assert_eq!(s.group.committed(&unrelated, 0), None);
}

#[test]
fn a_pattern_never_matches_the_dead_letter_topic() {
    let s = Scenario::new();
    let dead = format!("{}.dead", s.topic);
    s.kafka.create_topic(&dead, 1, &[]);
    s.send_to(&dead, [Record::numbered(99)]);
    s.set("topics", json!([format!("^{}.*", s.topic)])).set("retry.dead_letter", &*dead);
    s.produce(0..10);
    s.run_until_drained();
    s.handler.assert_each_once(0..10);
    assert_eq!(s.group.committed(&dead, 0), None);
}

#[test]
fn partitions_narrows_a_queue() {
    let s = Scenario::with_partitions(3);
    s.set("partitions", json!([0, 2]));
    s.produce(0..30);
    s.run_until_drained();
    s.handler.assert_each_once((0..30).filter(|n| n % 3 != 1));
    assert_eq!([0, 1, 2].map(|p| s.committed(p)), [Some(10), None, Some(10)]);
}

#[test]
fn partitions_can_be_given_by_topic() {
    let s = Scenario::with_partitions(2);
    let other = s.add_topic(2);
    s.set("topics", json!([s.topic, other]));
    s.set("partitions", json!({ &s.topic: [0], &other: [1] }));
    s.produce(0..2);
    s.send_to(&other, [Record::numbered(2).partition(0), Record::numbered(3).partition(1)]);
    s.run_until_drained();
    s.handler.assert_each_once([0, 3]);
}

#[test]
fn a_partition_that_appears_later_starts_at_its_beginning() {
    let s = Scenario::new();
    s.set("start", "latest");
    s.produce(0..10);
    s.run();
    s.await_committed(0, 10);

    s.kafka.grow_topic(&s.topic, 2);
    s.kafka.producer(&[]).send(&s.topic, (10..20).map(|n| Record::numbered(n).partition(1)));
    s.await_drained();
    s.handler.assert_each_once(10..20);
}

#[test]
fn two_groups_on_one_topic_and_one_redis_each_get_every_message() {
    let s = Scenario::with_partitions(2);
    let (audit_group, audit) = s.add_queue("audit", &s.topic);
    s.produce(0..200);
    s.run();
    s.await_drained();
    s.await_drained_by(&audit_group, &s.topic);
    s.handler.assert_each_once(0..200);
    audit.assert_each_once(0..200);
    assert_ne!(s.handler.calls_of(0)[0].id(), audit.calls_of(0)[0].id());
    assert_eq!(s.status_of_all().queue("audit").done_total, 200);
}

#[test]
fn run_can_be_narrowed_to_one_queue() {
    let s = Scenario::new();
    let other = s.add_topic(1);
    let (other_group, other_handler) = s.add_queue("other", &other);
    s.produce(0..10);
    s.send_to(&other, (10..20).map(Record::numbered));
    s.offramp(&["run", "--queue", QUEUE, "--until-drained"]).assert_code(0);
    s.handler.assert_each_once(0..10);
    assert_eq!(other_group.committed(&other, 0), None);

    s.run_until_drained();
    other_handler.assert_each_once(10..20);
    s.handler.assert_each_once(0..10);
}

#[test]
fn all_of_a_queues_keys_share_the_prefix_and_one_hash_tag() {
    let s = Scenario::new();
    s.config.set("redis.prefix", "acme");
    s.handler.hold(|_| true);
    s.produce(0..100);
    s.run();
    s.await_calls(1);
    assert!(!s.redis.keys("acme:{jobs}:batch:*").is_empty());
    let mut strays = s.redis.keys("*");
    strays.retain(|key| !key.starts_with("acme:{jobs}:"));
    assert_eq!(strays, [""; 0]);
}

#[test]
fn records_behind_an_open_transaction_are_counted_and_waited_for() {
    let s = Scenario::new();
    let producer = s.kafka.producer(&[("transactional.id", s.group.name())]);
    let mut offramp = None;
    producer.commit_after(&s.topic, [Record::numbered(0)], || {
        s.produce(1..101);
        let offramp = offramp.insert(s.start(&["run", "--until-drained"]));
        assert_eq!(s.await_problem("open_transaction").offset, Some(0));
        s.await_committed(0, 0);
        assert_eq!(s.status().unread, Some(101));
        assert!(offramp.is_running() && s.handler.calls().is_empty());
    });
    offramp.unwrap().wait().assert_code(0);
    s.handler.assert_each_once(0..101);
}
