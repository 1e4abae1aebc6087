//! How closely `rate_limit` is kept.

use std::thread;
use std::time::Duration;

use offramp_tests::Record;

use crate::bench::{Bench, assert_finished};
use crate::report::{Figures, Row, Target};
use crate::topics::{MESSAGE_BYTES, PARTITIONS};

const PER_SECOND: u64 = 500;
const MESSAGES: u64 = 5 * PER_SECOND;
const PAUSE: Duration = Duration::from_secs(3);
const OPENING: Duration = Duration::from_millis(500);

pub fn rate_limit(bench: &Bench) -> Vec<Row> {
    let record =
        |n: u64| Record::numbered(n).padded(MESSAGE_BYTES).partition(n as i32 % PARTITIONS);
    let rounds = bench.rounds(|| {
        let s = bench.observed_queue(&bench.empty_topic());
        s.set("rate_limit", format!("{PER_SECOND}/s"));
        s.run_without_workers();
        (0..3).for_each(|_| drop(s.run_only("worker")));
        s.await_status("three workers", |queue| queue.workers == 3);
        s.send([record(MESSAGES)]);
        s.await_drained();
        // A limiter that saved up while it was idle would spend that now.
        thread::sleep(PAUSE);
        s.send((0..MESSAGES).map(record));
        s.await_drained();
        assert_finished(&s, MESSAGES + 1);

        let starts: Vec<_> = s.handler.calls().iter().skip(1).map(|call| call.started).collect();
        let span = starts[starts.len() - 1] - starts[0];
        let opening = starts.iter().filter(|&&start| start - starts[0] < OPENING).count();
        ((starts.len() - 1) as f64 / span.as_secs_f64(), opening as f64 / OPENING.as_secs_f64())
    });

    let limit = PER_SECOND as f64;
    let deviation = Figures::of(&rounds, "%", |round| (round.0 / limit - 1.0).abs() * 100.0);
    let openings: Vec<_> = rounds.iter().map(|round| (round.1, limit)).collect();
    let case = format!("`rate_limit = \"{PER_SECOND}/s\"`, three workers: distance from the limit");
    let burst = "The same: the first half second after a pause";
    vec![
        Row::new(&case, deviation, Target::AtMost(5.0)),
        Row::ratio(burst, "the limit", "/s", &openings, Target::AtMost(1.05)),
    ]
}
