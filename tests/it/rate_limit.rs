//! `rate_limit`. A slow machine only makes calls later, so these check that none comes too soon.

use std::time::{Duration, Instant};

use offramp_tests::{Call, Record, Reply, Scenario, wait};

use crate::common::{seconds, stage, use_priorities};

#[test]
fn three_workers_share_one_limit_and_a_pause_earns_no_burst() {
    let s = Scenario::with_partitions(2);
    s.set("rate_limit", "50/s");
    s.run();
    s.run_only("worker");
    s.run_only("worker");
    s.await_status("three workers", |queue| queue.workers == 3);

    for first in [0, 100] {
        let start = Instant::now();
        s.produce(first..first + 100);
        let calls = s.await_calls(first as usize + 100);
        assert_spaced(&calls[first as usize..], start, Duration::from_millis(20));
        wait::throughout(seconds(2), "all is quiet", || s.handler.calls().len() == calls.len());
    }
    s.handler.assert_each_once(0..200);
}

#[test]
fn retries_count_against_the_limit() {
    let s = Scenario::new();
    s.set("rate_limit", "20/s").set("retry.backoff", "1ms").set("retry.max_backoff", "1ms");
    s.handler.reply(|call| Reply::fail_if(call.attempt() < 8));
    s.run();
    s.await_committed(0, 0);
    let start = Instant::now();
    s.produce(0..5);
    assert_spaced(&s.await_calls(40), start, Duration::from_millis(50));
}

#[test]
fn urgent_messages_get_the_limit_first_and_status_names_it() {
    let s = Scenario::new();
    use_priorities(&s);
    s.set("rate_limit", "5/s");
    s.produce(0..1_000);
    stage(&s, 1_000);
    s.run_only("worker");
    s.await_problem("rate_limited");

    s.send((1_000..1_010).map(|n| Record::numbered(n).priority("high")));
    s.await_call_of(1_009);
    let numbers = s.handler.numbers();
    let urgent: Vec<_> = numbers.into_iter().skip_while(|&n| n < 1_000).take(10).collect();
    assert_eq!(urgent, Vec::from_iter(1_000..1_010));
}

/// Checks that the calls kept to the pace from `start` on, give or take 5% and two calls.
#[track_caller]
fn assert_spaced(calls: &[Call], start: Instant, interval: Duration) {
    for (earlier, call) in (0..).zip(calls.iter().skip(2)) {
        let elapsed = call.started - start;
        assert!(elapsed >= (interval * earlier).mul_f64(0.95), "{earlier} calls in {elapsed:?}");
    }
}

#[test]
fn a_raised_limit_applies_at_once() {
    let s = Scenario::new();
    s.set("rate_limit", "1/h").produce(0..20);
    let services = s.run_without_workers();
    s.run_only("worker");
    s.await_successes(1);
    services.stop();
    s.set("rate_limit", "100/s").run_without_workers();
    s.await_drained();
    s.handler.assert_each_once(0..20);
}
