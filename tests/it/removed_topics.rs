//! Topics that leave a queue, by its settings or by being deleted, and topics that join it.

use offramp_tests::{QUEUE, Record, Scenario};
use serde_json::json;

use crate::common::stage;

#[test]
fn staged_work_of_a_topic_that_is_taken_out_is_committed_and_never_repeats() {
    let s = Scenario::new();
    let other = s.add_topic(2);
    s.set("topics", json!([s.topic, other]));
    s.send_to(&other, (0..100).map(Record::numbered));
    stage(&s, 100).stop();

    s.set("topics", json!([s.topic]));
    let offramp = s.run();
    s.await_drained_by(&s.group, &other);
    offramp.stop();
    s.redis.flush();
    s.set("topics", json!([s.topic, other])).run_until_drained();
    s.handler.assert_each_once(0..100);
}

#[test]
fn staged_work_is_left_unrun_when_all_topics_are_replaced() {
    let s = Scenario::new();
    let other = s.add_topic(1);
    s.produce(0..100);
    stage(&s, 100).stop();
    s.send_to(&other, [Record::numbered(100)]);
    s.set("topics", &*other).run_until_drained();
    s.handler.assert_each_once([100]);
    s.set("topics", &*s.topic).run_until_drained();
    s.handler.assert_each_once(0..101);
}

#[test]
fn a_deleted_topics_unread_records_are_named_and_its_state_is_removed() {
    let s = Scenario::new();
    let doomed = format!("{}-doomed", s.topic);
    s.set("topics", format!("^{}", s.topic));
    s.kafka.create_topic(&doomed, 3, &[]);
    s.run();
    s.await_drained_by(&s.group, &doomed);
    s.offramp(&["pause", QUEUE, "--topic", &doomed]).assert_code(0);
    s.send_to(&doomed, (0..500).map(Record::numbered));
    crate::common::await_next_commits(&s);
    s.kafka.delete_topic(&doomed);

    let loss = s.await_problem("retention_loss");
    assert!(loss.mentions(&doomed) && loss.mentions("500"), "{loss:?}");
    let fields = |hash: &String| s.redis.query::<Vec<String>>(&["HKEYS", hash]);
    let hashes =
        ["*:v2:cursors", "*:progress", "*:confirmed"].map(|name| s.redis.keys(name)).concat();
    s.until("its state to be removed", || {
        !hashes.iter().flat_map(fields).any(|of| of.contains(&doomed))
    });
    s.produce(0..1);
    s.await_drained();
}

#[test]
fn status_says_when_only_some_processes_have_a_topic() {
    let s = Scenario::new();
    let (first, other) = (s.run(), s.add_topic(4));
    s.await_drained();
    s.send_to(&other, (0..100).map(Record::numbered));
    s.set("topics", json!([s.topic, other])).run();
    assert!(s.await_problem("settings_differ").mentions(&other));
    first.stop();
    s.await_drained_by(&s.group, &other);
    s.handler.assert_each_once(0..100);
}
