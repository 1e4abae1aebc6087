//! Under default settings, each key ends with its last message's effect.

use offramp_tests::{Call, Record, Reply, Scenario};

use crate::common::{park_failures, with_random_keys};

#[test]
fn the_updates_of_a_key_arrive_in_order_without_any_setting() {
    let s = Scenario::new();
    s.handler.reply(|call| Reply::ok().after_ms(fastrand::Rng::with_seed(call.number()).u64(..20)));
    let records = Vec::from_iter((0..1000).map(|n| Record::numbered(n).key((n / 5).to_string())));
    s.send(records.clone());
    s.run_until_drained();
    s.handler.assert_last_values(&records);
    s.handler.assert_key_order();
}

#[test]
fn a_key_goes_on_past_a_message_with_its_own_delay_and_past_a_dead_letter() {
    let s = Scenario::new();
    s.handler.reply(|call| if call.number() == 1 { Reply::reject() } else { Reply::ok() });
    let record = |number| Record::numbered(number).key("k");
    s.send([record(0).header("offramp-delay", "1h"), record(1), record(2)]);
    s.run();
    s.await_successes(1);
    assert_eq!((s.handler.numbers(), s.dead_letters().len()), (vec![1, 2], 1));
}

#[test]
fn status_says_when_keys_and_not_workers_limit_the_rate() {
    let s = Scenario::new();
    let gate = s.handler.hold(|_| true);
    s.produce_keyed(0..200, 2);
    s.run();
    let problem = s.await_problem("few_keys");
    assert!(problem.mentions("2 of 32 slots") && problem.mentions("order"), "{problem:?}");
    s.produce_keyed(200..300, 100);
    s.await_no_problem("few_keys");
    gate.open();
    s.await_drained();
}

#[test]
fn no_key_is_stale_after_losses_of_redis_together_with_the_checkpoint() {
    let s = Scenario::with_partitions(3);
    let records = with_random_keys(0..30_000, 5_000);
    s.send(records.clone());
    // While some keys stand still, the finished messages lie scattered between theirs.
    let stands_still =
        |call: &Call, digits: &[u8]| digits.contains(call.key().unwrap().last().unwrap());
    park_failures(&s);
    for digits in [b"0123", b"0189"] {
        s.handler
            .reply(move |call| Reply::fail_if(call.number() < 6_000 && stands_still(call, digits)));
        let before = s.handler.count(|_| true);
        let offramp = s.run();
        s.await_status("only parked messages left", |queue| {
            queue.unread == Some(0)
                && queue.ready + queue.running + queue.blocked == 0
                && queue.parked > 0
        });
        offramp.stop();
        let metadata = s.group.commit_of(&s.topic, 0).unwrap().metadata;
        assert!(metadata.len() > 2_000 && s.handler.count(|_| true) > before + 5_000, "{metadata}");
        s.kafka.delete_topic(&s.state_topic());
        s.redis.flush();
    }
    s.handler.reply(|_| Reply::ok());
    s.run();
    s.await_drained();
    assert!(s.await_problem("checkpoint_lost").mentions("falls back on its commits"));
    s.handler.assert_last_values(&records);
}
