//! What a loss of Redis costs, and how large the checkpoint gets.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use offramp_tests::{Record, Scenario};
use serde_json::json;

use super::throughput::await_done;
use crate::bench::{Bench, RUN_LIMIT, skip_to_last};
use crate::report::{Figures, Row, Target};
use crate::topics::{MESSAGE_BYTES, Mix, PARTITIONS, Topic};

/// Times how long each of three losses holds up a message that is produced right after it.
pub fn recovery(bench: &Bench) -> Vec<Row> {
    const EVERY: u64 = 11;
    let waiting = bench.messages / 50;
    let rounds = bench.rounds(|| {
        // It gets more messages, so it cannot be a topic that later runs use again.
        let s = bench.queue(&bench.empty_topic());
        let per_partition = waiting / PARTITIONS as u64 * EVERY;
        for partition in 0..PARTITIONS {
            let record = |n| Record::numbered(n).padded(MESSAGE_BYTES).partition(partition);
            // One more, which waits too, so that the next three offsets succeed.
            s.send((0..=per_partition).map(record));
        }
        let all = (per_partition + 1) * PARTITIONS as u64;
        let parked = (per_partition / EVERY + 1) * PARTITIONS as u64;
        park_every(&s, EVERY);
        let process = s.run();
        await_done(&s, &process, 0..all - parked);
        [(); 3].map(|()| time_recovery(&s, parked).as_secs_f64())
    });
    let case = "1/50 of the backlog waits, among ten times as many finished: from a loss of Redis \
                until each partition has done a new message; the slowest of three losses";
    let slowest = Figures::of(&rounds, " s", |times| times.iter().copied().fold(0.0, f64::max));
    vec![Row::new(case, slowest, Target::AtMost(10.0))]
}

/// The same number of messages waits after a run, and after one that is ten times as long.
pub fn state_topic(bench: &Bench) -> Vec<Row> {
    let topic = bench.backlog(Mix::Last);
    let rounds = bench.rounds(|| [1, 10].map(|part| after_run(bench, &topic, part)));
    let pairs = |figure: fn(&(f64, f64)) -> f64| {
        Vec::from_iter(rounds.iter().map(|[long, short]| (figure(long), figure(short))))
    };
    let (sizes, times) = (pairs(|of| of.0), pairs(|of| of.1));
    let case = "The state topic, as compaction leaves it, with 1 in 500 of the backlog waiting";
    vec![
        Row::ratio(case, "a tenth of the run", " KiB", &sizes, Target::AtMost(2.0)),
        Row::ratio(
            "The same: from a start on an empty Redis until the partitions are open",
            "a tenth of the run",
            " s",
            &times,
            Target::AtMost(2.0),
        ),
    ]
}

/// Runs one part in `parts` of the backlog, in which the attempts of many messages come and go, and
/// then its end, in which the failed ones stay. Returns the topic's size and the time to open it.
fn after_run(bench: &Bench, topic: &Topic, parts: u64) -> (f64, f64) {
    const EVERY: u64 = 50;
    let s = bench.queue(&topic.name);
    skip_to_last(&s, topic, bench.messages / parts);
    s.set("handler.fail_every", EVERY);
    s.set("retry", json!({ "backoff": "1s", "max_attempts": 2 }));
    s.start(&["run", "--until-drained"]).wait_within(RUN_LIMIT).assert_code(0);

    let last = skip_to_last(&s, topic, bench.messages / 10);
    park_every(&s, EVERY);
    let process = s.run();
    s.await_status("only parked messages", |queue| {
        let is_resting = queue.ready + queue.running == 0 && queue.unread == Some(0);
        is_resting && queue.parked + PARTITIONS as u64 >= last / EVERY
    });
    process.stop();

    let records = s.kafka.read(&s.state_topic()).into_iter();
    let kept = BTreeMap::from_iter(records.map(|record| (record.key, record.value)));
    let bytes: usize = kept.values().flatten().map(Vec::len).sum();
    s.redis.flush();
    let start = Instant::now();
    s.run_only("committer").await_log("had lost the queue's state");
    (bytes as f64 / 1024.0, start.elapsed().as_secs_f64())
}

fn park_every(s: &Scenario, every: u64) {
    s.set("handler.fail_every", every);
    s.set("retry", json!({ "backoff": "1h", "max_backoff": "1h" }));
}

fn time_recovery(s: &Scenario, parked: u64) -> Duration {
    // The quiet moment in which the checkpoint catches up.
    std::thread::sleep(Duration::from_secs(3));
    let start = Instant::now();
    s.redis.flush();
    s.send((0..PARTITIONS).map(|partition| Record::numbered(0).partition(partition)));
    let status = s.await_status("the new messages done", |queue| {
        queue.unread == Some(0) && queue.ready + queue.running == 0 && queue.parked == parked
    });
    assert_eq!(status.done_total, PARTITIONS as u64, "finished messages have run again");
    start.elapsed()
}
