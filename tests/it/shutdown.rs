//! SIGTERM.

use offramp_tests::{Call, Kafka, Process, Reply, Scenario, wait};

use crate::common::seconds;

#[test]
fn open_calls_finish_and_are_committed_before_the_exit() {
    let s = Scenario::new();
    let gate = s.handler.hold(|_| true);
    s.produce(0..5);
    let run = s.run();
    s.await_calls(5);
    run.terminate();
    // Longer than the lease, which the worker must go on renewing.
    wait::throughout(seconds(3), "the calls stay open", || s.handler.count(Call::is_open) == 5);

    gate.open();
    run.wait().assert_code(0);
    s.handler.assert_each_once(0..5);
    assert_eq!(s.committed(0), Some(5));
}

#[test]
fn calls_that_outlast_the_timeout_are_cancelled_and_spend_no_attempt() {
    let s = Scenario::new();
    // With this lease, only claims that were handed back can run again within the test.
    s.set("shutdown_timeout", "1s").set("lease", "10m").set("retry.max_attempts", 1);
    let gate = s.handler.hold(|_| true);
    s.produce(0..5);
    s.run_without_workers();
    let worker = s.run_only("worker");
    s.await_calls(5);
    worker.stop();
    s.until("five hang-ups", || s.handler.count(Call::was_cancelled) == 5);

    gate.open();
    s.run_only("worker");
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..5);
    assert_eq!(s.handler.count(|call| call.attempt() > 1), 0);
}

#[test]
fn stopping_everything_mid_stream_repeats_nothing() {
    let s = Scenario::with_partitions(2);
    let processes = start_a_stream(&s);
    stop_in_time(&processes);
    s.run_until_drained();
    s.handler.assert_each_once(0..1_000);
}

#[test]
fn stopping_everything_with_the_broker_down_repeats_nothing() {
    let s = Scenario::builder().partitions(2).kafka(Kafka::private(&[])).build();
    let processes = start_a_stream(&s);
    s.kafka.stop();
    stop_in_time(&processes);
    s.kafka.start();
    s.run_until_drained();
    s.handler.assert_each_once(0..1_000);
}

#[test]
fn a_service_that_waits_for_redis_still_stops() {
    let s = Scenario::new();
    s.set("shutdown_timeout", "3s");
    s.redis.kill();
    let run = s.run();
    run.await_log(&s.redis.address());
    stop_in_time(&[run]);
}

#[test]
fn a_drain_that_is_stopped_early_does_not_pass_for_finished() {
    let s = Scenario::new();
    s.set("delay", "1h");
    s.produce(0..1);
    let run = s.start(&["run", "--until-drained"]);
    s.await_status("the message parked", |queue| queue.parked == 1);
    run.terminate();
    run.wait().assert_code(1).assert_says(&["before the queue was drained"]);
}

fn start_a_stream(s: &Scenario) -> [Process; 4] {
    s.set("concurrency", 8).set("shutdown_timeout", "3s");
    s.handler.reply(|_| Reply::ok().after_ms(20));
    s.produce(0..1_000);
    let processes = s.run_apart();
    s.await_calls(100);
    processes
}

/// Kafka's client, left alone, would take 45 s; the limit only has to tell the two apart.
fn stop_in_time(processes: &[Process]) {
    processes.iter().for_each(Process::terminate);
    let all_gone = || processes.iter().all(|process| !process.is_running()).then_some(());
    wait::within(seconds(3 + 7), "every service to exit", all_gone);
    for process in processes {
        process.wait().assert_code(0);
    }
}
