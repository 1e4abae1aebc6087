//! A Redis that comes back with an older state, as it does by default after a crash.

use offramp_tests::{QUEUE, Scenario};

use crate::common::{await_next_commits, stage, with_random_keys};

#[test]
fn nothing_is_claimed_until_the_committer_has_checked_it() {
    let s = Scenario::new();
    s.run_only("ingestor,prioritizer");
    let (mut committer, mut all) = (s.run_only("committer"), Vec::new());
    for round in 0..2 {
        let records = with_random_keys(round * 500..(round + 1) * 500, 200);
        s.send(records.clone());
        all.extend(records);
        s.await_status("all staged", |queue| queue.ready + queue.blocked == 500);
        s.redis.snapshot();
        let worker = s.run_only("worker");
        s.await_drained();
        committer.stop();

        s.redis.restart();
        s.await_problem_where("settling", |problem| problem.mentions("committer"));
        s.await_status("a worker and old work", |queue| queue.workers == 1 && queue.ready > 0);
        committer = s.run_only("committer");
        s.await_status("nothing left", |queue| {
            queue.is_idle() && queue.problem("settling").is_none()
        });
        worker.stop();
    }
    s.handler.assert_each_once(0..1000);
    s.handler.assert_last_values(&all);
}

#[test]
fn messages_that_a_seek_has_skipped_stay_skipped() {
    let s = Scenario::new();
    s.produce(0..100);
    stage(&s, 100);
    s.redis.snapshot();
    s.offramp(&["seek", QUEUE, "--to-latest", "--yes"]).assert_code(0);
    s.run_only("worker");
    s.await_status("a worker", |queue| queue.workers == 1);
    s.redis.restart();
    s.produce(100..101);
    s.await_drained();
    s.handler.assert_each_once([100]);
}

#[test]
fn a_lifted_pause_stays_lifted_and_the_others_stay() {
    let s = Scenario::with_partitions(2);
    s.run();
    s.await_committed(1, 0);
    s.offramp(&["pause", QUEUE, "--partition", "0"]).assert_code(0);
    s.offramp(&["pause", QUEUE, "--partition", "1"]).assert_code(0);
    s.offramp(&["pause", QUEUE]).assert_code(0);
    s.redis.snapshot();
    s.offramp(&["resume", QUEUE]).assert_code(0);
    await_next_commits(&s);
    s.redis.restart();
    s.produce(0..10);
    s.await_drained();

    s.offramp(&["pause", QUEUE, "--partition", "1"]).assert_code(0);
    s.offramp(&["pause", QUEUE, "--partition", "0"]).assert_code(0);
    s.redis.snapshot();
    s.offramp(&["resume", QUEUE, "--partition", "0"]).assert_code(0);
    await_next_commits(&s);
    s.redis.restart();
    s.produce(10..20);
    s.await_committed(0, 10);
    assert_eq!(s.await_problem("paused").partition, Some(1));
    s.handler.assert_each_once((0..10).chain((10..20).step_by(2)));

    // A pause that was lifted and then set again is still wanted.
    s.redis.snapshot();
    for verb in ["resume", "pause"] {
        s.offramp(&[verb, QUEUE, "--partition", "1"]).assert_code(0);
        await_next_commits(&s);
    }
    s.redis.restart();
    s.produce(20..30);
    s.await_committed(0, 15);
    assert_eq!(s.await_problem("paused").partition, Some(1));
    s.handler.assert_each_once((0..20).chain((20..30).step_by(2)));
}
