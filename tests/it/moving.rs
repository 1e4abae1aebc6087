//! Moving in from a plain consumer group, and out again by `offramp drain`.

use offramp_tests::{Call, QUEUE, Record, Reply, Scenario, wait};

use crate::common::{BULKY, park_failures, seconds, use_priorities};

/// What a plain consumer of the group reads from its commits to the end, and Offramp has not done.
#[track_caller]
fn assert_the_rest_is_left(s: &Scenario, mut handled: Vec<u64>, total: u64) {
    handled.extend(s.handler.calls().iter().filter(|call| call.succeeded()).map(Call::number));
    let ends = (0..).zip(s.kafka.ends(&s.topic));
    let left: i64 = ends.map(|(partition, end)| end - s.committed(partition).unwrap()).sum();
    handled.extend(s.group.join(&s.topic).consume(left as usize).iter().map(Record::number));
    handled.sort();
    assert_eq!(handled, Vec::from_iter(0..total));
}

#[test]
fn moving_in_and_out_in_mid_stream_loses_and_repeats_nothing() {
    let s = Scenario::with_partitions(3);
    s.set("order", "key").set("concurrency", 8);
    s.produce_keyed(0..3_000, 50);
    let old = s.group.join(&s.topic);
    let before = old.consume(300);
    let run = s.run();
    s.await_problem("group_in_use");
    s.offramp(&["drain", QUEUE]).assert_code(1).assert_says(&["has members"]);
    s.handler
        .reply(|call| Reply::fail_if(call.number() % 37 == 0 && call.attempt() == 1).after_ms(20));
    drop(old);

    s.await_successes(200);
    s.offramp(&["drain", QUEUE]).assert_code(0).assert_says(&["drained and paused"]);
    let calls = s.handler.calls().len();
    s.produce_keyed(3_000..3_100, 50);
    s.offramp(&["drain", QUEUE]).assert_code(0);
    assert!(s.status().paused);
    run.stop();
    assert_eq!(s.handler.calls().len(), calls);
    s.handler.assert_key_order();
    assert_the_rest_is_left(&s, before.iter().map(Record::number).collect(), 3_100);
}

#[test]
fn a_drain_runs_only_what_precedes_finished_messages_and_lists_what_is_parked_there() {
    let s = Scenario::new();
    park_failures(&s);
    s.handler.reply(|call| Reply::fail_if([3, 5].contains(&call.number()) && call.attempt() == 1));
    s.produce(0..10);
    s.run();
    s.await_status("two parked", |queue| (queue.done_total, queue.parked) == (8, 2));
    s.offramp(&["pause", QUEUE]).assert_code(0);
    s.produce(10..50);
    s.await_status("40 more staged", |queue| queue.ready == 40);

    let [third, fifth] = [3, 5].map(|offset| format!("{}/0/{offset}", s.topic));
    let interrupted = s.start(&["drain", QUEUE]);
    interrupted.await_log("up to 2 messages");
    interrupted.kill();
    s.offramp(&["drain", QUEUE]).assert_code(1).assert_says(&[&third, &fifth, "HTTP 500"]);
    assert!(s.await_problem("paused").mentions("drain"));
    s.offramp(&["message", "retry", QUEUE, &third]).assert_code(0);
    s.offramp(&["message", "dead-letter", QUEUE, &fifth]).assert_code(0);
    s.offramp(&["drain", QUEUE]).assert_code(0).assert_says(&["committed 10"]);
    assert_eq!(s.committed(0), Some(10));
    wait::throughout(seconds(1), "no further call", || s.handler.calls().len() == 11);

    // Back in, after a plain consumer has taken the next five.
    s.group.commit(&s.topic, 0, 15);
    s.await_status("the commit honoured", |queue| queue.unread == Some(35) && queue.parked == 0);
    s.offramp(&["resume", QUEUE]).assert_code(0);
    s.await_drained();
    s.handler.assert_each_succeeded_once((0..10).filter(|&n| n != 5).chain(15..50));
}

#[test]
fn a_stopped_queue_is_drained_of_what_an_urgent_message_has_overtaken() {
    let s = Scenario::new();
    use_priorities(&s);
    s.set("max_staged", "1MiB").set("shutdown_timeout", "1ms");
    s.produce_with(0..400, |record| record.padded(BULKY));
    s.produce_with(400..401, |record| record.priority("high"));
    let staging = s.run_without_workers();
    s.await_status("the urgent one staged", |queue| queue.priority("high").ready == 1);
    let gate = s.handler.hold(|call| call.number() < 400);
    let worker = s.run_only("worker");
    s.await_status("the urgent one done", |queue| queue.done_total == 1);
    worker.stop();
    staging.stop();
    s.until("the held calls cancelled", || s.handler.count(Call::is_open) == 0);
    gate.open();
    s.produce(401..420);

    // The commit alone remembers the urgent message now.
    s.redis.flush();
    s.offramp(&["drain", QUEUE]).assert_code(0).assert_says(&["up to 400", "committed 401"]);
    assert_the_rest_is_left(&s, Vec::new(), 420);
}

#[test]
fn at_most_once_is_drained_up_to_what_it_has_committed_ahead() {
    let s = Scenario::new();
    s.set("delivery", "at-most-once").set("concurrency", 2);
    s.handler.reply(|_| Reply::ok().after_ms(50));
    s.produce(0..2_000);
    let run = s.run();
    s.await_successes(10);
    s.offramp(&["drain", QUEUE]).assert_code(0);
    run.stop();
    assert_the_rest_is_left(&s, Vec::new(), 2_000);
}

#[test]
fn a_partition_with_records_and_no_offset_is_refused_by_name() {
    let s = Scenario::with_partitions(2);
    s.set("start", "committed");
    s.produce(0..200);
    s.kafka.grow_topic(&s.topic, 3);
    s.group.commit(&s.topic, 0, 99);
    assert_eq!(s.status().unread, Some(101));
    // It is still refused after a restart, when the other partitions have Offramp's own commits.
    for _ in 0..2 {
        let offramp = s.run();
        let problem = s.await_problem("no_offsets");
        assert!(problem.partition == Some(1) && problem.mentions("offramp seek"), "{problem:?}");
        s.await_committed(0, 100);
        s.await_committed(2, 0);
        offramp.stop();
        s.redis.flush();
    }
    s.offramp(&["seek", QUEUE, "--partition", "1", "--to-latest", "--yes"]).assert_code(0);
    s.run_until_drained();
    s.handler.assert_each_once([198]);

    s.kafka.grow_topic(&s.topic, 4);
    s.kafka.producer(&[]).send(&s.topic, [Record::numbered(200).partition(3)]);
    s.run_until_drained();
    s.handler.assert_each_once([198, 200]);
}
