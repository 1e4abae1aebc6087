//! A message behind a backlog that is far larger than the budgets, and that backlog's drain.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use offramp_tests::{Process, Record, Reply, Scenario, wait};

use super::footprint::mib;
use super::latency::send_evenly;
use crate::bare::{age_of_stamp, stamp};
use crate::bench::{Bench, RUN_LIMIT, assert_finished};
use crate::report::{Figures, Row, Target};
use crate::topics::{MESSAGE_BYTES, PARTITIONS, Topic};

const DAY: Duration = Duration::from_secs(86_400);
const PROBES: u32 = 300;

/// What fills one partition ahead of the messages that could run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ahead {
    OneKey,
    FarDelays,
    LowPriority,
}

struct Overtaking {
    seconds: f64,
    bare_seconds: f64,
    slow_probe_ms: f64,
    bytes_each: f64,
    process_mib: f64,
}

struct Drain {
    micros_each: f64,
    kafka_mib: f64,
    process_mib: f64,
}

/// The drains are of the whole backlog and of a tenth of it. The last figure is the topic in MiB.
type Round = (Overtaking, [Drain; 2], f64);

pub fn behind(bench: &Bench, ahead: Ahead) -> Vec<Row> {
    let (many, few) = (2 * bench.messages, bench.messages / 5);
    let rounds = bench.rounds(|| {
        let (topic, before) = (ahead.topic(bench, many), loopback_bytes());
        let bare = bench.bare_loop(&topic).elapsed;
        let topic_mib = mib(loopback_bytes() - before);
        let drains = [many, few].map(|messages| ahead.drain(bench, messages, bare));
        (ahead.overtake(bench, many), drains, topic_mib)
    });
    let name = match ahead {
        Ahead::OneKey => "a flood of one key",
        Ahead::FarDelays => "far delays",
        Ahead::LowPriority => "low priority in key order",
    };
    let pairs = |pair: fn(&Round) -> (f64, f64)| Vec::from_iter(rounds.iter().map(pair));
    vec![
        Row::ratio(
            &format!(
                "Behind {name}, twice the backlog: from the start until the last message runs"
            ),
            "bare poll loop reading all",
            " s",
            &pairs(|(of, ..)| (of.seconds, of.bare_seconds)),
            Target::AtMost(2.0),
        ),
        Row::new(
            "The same: from produce to handler after that, 99th percentile",
            Figures::of(&rounds, " ms", |(of, ..)| of.slow_probe_ms),
            Target::AtMost(100.0),
        ),
        Row::new(
            "The same: Redis's memory for each message that is set aside",
            Figures::of(&rounds, " bytes", |(of, ..)| of.bytes_each),
            Target::AtMost(16.0),
        ),
        Row::new(
            "The same: the one process that runs all services",
            Figures::of(&rounds, " MiB", |(of, [drain, _], _)| {
                of.process_mib.max(drain.process_mib)
            }),
            Target::AtMost(500.0),
        ),
        Row::ratio(
            "The same: read from Kafka to drain it",
            "the topic",
            " MiB",
            &pairs(|(_, [drain, _], topic)| (drain.kafka_mib, *topic)),
            Target::AtMost(3.0),
        ),
        Row::ratio(
            "The same: time for each message of the drain",
            "a tenth as many",
            " µs",
            &pairs(|(_, [many, few], _)| (many.micros_each, few.micros_each)),
            Target::AtMost(1.5),
        ),
    ]
}

impl Ahead {
    /// So many messages in the first partition, and one behind them that could run.
    fn topic(self, bench: &Bench, messages: u64) -> Topic {
        let name =
            format!("offramp-bench-{self:?}-{messages}-{}", written().as_secs()).to_lowercase();
        Topic::load_with(&bench.kafka, name, PARTITIONS, messages + 1, |producer, name| {
            let mut random = fastrand::Rng::with_seed(1);
            for number in 0..messages {
                let record = Record::numbered(number).padded(MESSAGE_BYTES).partition(0);
                let record = match self {
                    Self::OneKey => record.key("flood"),
                    Self::FarDelays => record.timestamp_ms(written().as_millis() as i64),
                    Self::LowPriority => {
                        record.key(format!("key-{}", random.u64(..messages / 10))).priority("low")
                    }
                };
                producer.enqueue(name, &record);
            }
            producer.enqueue(name, &probe(0));
            producer.flush();
        })
    }

    /// Under `FarDelays`, the backlog falls due after `wait`.
    fn configure(self, s: &Scenario, wait: Duration) {
        s.set("order", "auto");
        match self {
            Self::OneKey => s,
            Self::FarDelays => {
                s.set("delay", format!("{}ms", (since_1970() - written() + wait).as_millis()))
            }
            Self::LowPriority => s.set("priority.header", "priority"),
        };
    }

    /// Runs the backlog with a 10 ms handler, and times the messages behind it.
    fn overtake(self, bench: &Bench, messages: u64) -> Overtaking {
        let topic = self.topic(bench, messages);
        let bare_seconds = bench.bare_loop(&topic).elapsed.as_secs_f64();
        let (s, (sender, probes)) = (bench.observed_queue(&topic.name), mpsc::channel());
        self.configure(&s, DAY);
        s.handler.reply(move |call| {
            if call.offset() >= messages as i64 {
                sender.send(call.clone()).expect("every probe is awaited");
            }
            Reply::ok().after_ms(10)
        });
        let next = || probes.recv_timeout(RUN_LIMIT).expect("a message behind the backlog runs");

        let (start, process) = (Instant::now(), s.run());
        let seconds = (next().started - start).as_secs_f64();
        // Each earlier round has left its probes in the topic.
        (messages + 1..topic.messages()).for_each(|_| drop(next()));
        send_evenly(bench, &s.topic, PROBES, Duration::from_millis(20), probe);
        let mut waits =
            Vec::from_iter((0..PROBES).map(|_| next()).map(|of| age_of_stamp(&of.body, of.time)));
        waits.sort_by(f64::total_cmp);

        let set_aside = s.status().set_aside;
        assert!(set_aside > 0, "nothing was set aside: raise --messages");
        let index: f64 =
            s.redis.query(&["MEMORY", "USAGE", &s.redis.keys("*:v2:pages")[0], "SAMPLES", "0"]);
        let process_mib = mib(process.peak_memory_bytes().expect("it still runs"));
        process.kill();
        let slow_probe_ms = waits[waits.len() * 99 / 100] * 1e3;
        Overtaking {
            seconds,
            bare_seconds,
            slow_probe_ms,
            bytes_each: index / set_aside as f64,
            process_mib,
        }
    }

    /// Runs all of it with the `noop` handler. Delayed messages are first given the time to be read,
    /// and the rest of that time is not counted.
    fn drain(self, bench: &Bench, messages: u64, bare: Duration) -> Drain {
        let topic = self.topic(bench, messages);
        let (s, wait) = (bench.queue(&topic.name), 3 * bare + Duration::from_secs(3));
        self.configure(&s, wait);
        let (start, before) = (Instant::now(), loopback_bytes());
        let (process, mut idle) = (s.start(&["run", "--until-drained"]), Duration::ZERO);
        if self == Self::FarDelays {
            let read = || s.redis.keys("*:batch:*").len() > 1 && s.status().unread == Some(0);
            wait::within(RUN_LIMIT, "the reading", || {
                thread::sleep(Duration::from_millis(200));
                read().then_some(())
            });
            idle = wait.saturating_sub(start.elapsed());
        }
        let process_mib = mib(peak_memory_until_exit(&process));
        let elapsed = start.elapsed() - idle;
        let redis: u64 = ["input", "output"]
            .map(|way| s.redis.info::<u64>(&format!("total_net_{way}_bytes")))
            .iter()
            .sum();
        let kafka_mib = mib(loopback_bytes() - before - redis);
        assert_finished(&s, topic.messages());
        Drain { micros_each: elapsed.as_secs_f64() * 1e6 / messages as f64, kafka_mib, process_mib }
    }
}

/// A message that is urgent, has a key of its own, and is so old that no delay holds it back.
fn probe(number: u32) -> Record {
    let long_ago = (written() - 365 * DAY).as_millis() as i64;
    Record::new(stamp())
        .key(format!("probe-{number}"))
        .priority("high")
        .timestamp_ms(long_ago)
        .partition(0)
}

/// The timestamp of every delayed record. It changes seldom, so that a topic can be used again.
fn written() -> Duration {
    let period = 100 * DAY.as_secs();
    Duration::from_secs(since_1970().as_secs() / period * period)
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

fn peak_memory_until_exit(process: &Process) -> u64 {
    let mut peak = 0;
    wait::within(RUN_LIMIT, "the drain", || {
        thread::sleep(Duration::from_millis(20));
        peak = peak.max(process.peak_memory_bytes().unwrap_or(0));
        process.exit()
    });
    process.wait().assert_code(0);
    peak
}

/// All bytes that have crossed the loopback interface. This includes what a client has prefetched
/// and then discarded, which no count of records would show.
fn loopback_bytes() -> u64 {
    let devices = std::fs::read_to_string("/proc/net/dev").unwrap();
    let figures = devices.lines().find_map(|line| line.trim().strip_prefix("lo:")).unwrap();
    figures.split_whitespace().next().unwrap().parse().unwrap()
}
