//! Attempts and backoff.

use std::time::Duration;

use offramp_tests::{Call, Reply, Scenario};

use crate::common::park_failures;

#[test]
fn the_backoff_doubles_and_the_id_stays() {
    let s = Scenario::new();
    s.set("retry.backoff", "300ms").set("retry.max_backoff", "1m");
    s.handler.reply(|call| Reply::fail_if(call.attempt() < 5));
    s.produce(0..1);
    s.run_until_drained();

    let calls = s.handler.calls();
    assert_eq!(calls.iter().map(Call::attempt).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    for (pair, nominal_ms) in calls.windows(2).zip([300, 600, 1_200, 2_400]) {
        let pause = pair[1].started - pair[0].started;
        // Jitter may take up to half away.
        assert!(pause >= Duration::from_millis(nominal_ms / 2), "{pause:?} for {nominal_ms} ms");
        assert_eq!(pair[0].id(), pair[1].id());
    }
}

#[test]
fn zero_attempts_means_until_success_with_a_capped_backoff() {
    let s = Scenario::new();
    s.set("retry.max_attempts", 0).set("retry.backoff", "10ms").set("retry.max_backoff", "20ms");
    s.handler.reply(|call| Reply::fail_if(call.attempt() < 70));
    s.produce(0..1);
    s.run_until_drained();
    assert_eq!(s.handler.calls().len(), 70);
    assert_eq!(s.status().dead_total, 0);
}

#[test]
fn a_message_that_waits_for_a_retry_holds_only_the_commit() {
    let s = Scenario::new();
    park_failures(&s);
    s.handler.reply(|call| Reply::fail_if(call.number() == 7));
    s.produce(0..42);
    s.run();
    s.await_committed(0, 7);

    let problem = s.await_problem("commit_held");
    assert_eq!(problem.topic.as_ref(), Some(&s.topic));
    assert_eq!((problem.partition, problem.offset), (Some(0), Some(7)));
    assert!(problem.message.contains("500") && problem.since.is_some(), "{problem:?}");
    let status = s.await_status("the rest done", |queue| queue.done_total == 41);
    assert_eq!((status.parked, status.priority("normal").parked), (1, 1));
    s.handler.assert_each_once(0..42);
}
