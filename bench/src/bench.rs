//! What the cases share: the broker, its topics, and the timing of either side.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use offramp_tests::{Kafka, Process, Scenario, command, unique};
use serde_json::{Value, json};

use crate::topics::{Mix, PARTITIONS, Topic};

/// Ends a run that is stuck.
pub const RUN_LIMIT: Duration = Duration::from_secs(600);

pub struct Bench {
    pub kafka: Arc<Kafka>,
    pub messages: u64,
    /// The folder to write results into.
    pub docs: Option<PathBuf>,
    /// The program that is measured.
    pub offramp: PathBuf,
    pub rounds: u32,
    warm: RefCell<BTreeSet<Mix>>,
}

/// One side's way through some messages.
#[derive(Clone, Copy)]
pub struct Timing {
    pub messages: u64,
    pub elapsed: Duration,
    pub cpu: Duration,
}

impl Timing {
    pub fn per_second(&self) -> f64 {
        self.messages as f64 / self.elapsed.as_secs_f64()
    }

    pub fn cpu_micros_each(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.messages as f64
    }
}

impl Bench {
    pub fn new(offramp: PathBuf, messages: u64, rounds: u32, docs: Option<PathBuf>) -> Self {
        let kafka = Kafka::running().unwrap_or_else(|| {
            // The tests' broker trades its top speed for a quick start.
            Kafka::private_with(|command| _ = command.env("KAFKA_JAVA_OPTIONS", "-Xmx1g"))
        });
        Self { kafka: Arc::new(kafka), messages, docs, offramp, rounds, warm: RefCell::default() }
    }

    pub fn rounds<T>(&self, round: impl FnMut() -> T) -> Vec<T> {
        std::iter::repeat_with(round).take(self.rounds as usize).collect()
    }

    /// A preloaded topic. Its first reading is not counted: it warms the broker and the page cache.
    pub fn backlog(&self, mix: Mix) -> Topic {
        let topic = Topic::load(&self.kafka, mix, self.messages);
        if self.warm.borrow_mut().insert(mix) {
            self.bare_loop(&topic);
        }
        topic
    }

    pub fn empty_topic(&self) -> String {
        let name = unique("offramp-bench");
        self.kafka.create_topic(&name, PARTITIONS, &[]);
        name
    }

    /// An unordered queue with the `noop` handler and otherwise default settings, in a new group and a new Redis.
    pub fn queue(&self, topic: &str) -> Scenario {
        let builder = Scenario::builder().kafka(self.kafka.clone()).offramp(self.offramp.clone());
        let s = builder.topic(topic).build();
        s.set("lease", Value::Null).set("retry", Value::Null).set("order", "none");
        s.set("handler", json!({ "type": "noop" }));
        s
    }

    /// Like [`queue`](Self::queue), with the scenario's own HTTP handler.
    pub fn observed_queue(&self, topic: &str) -> Scenario {
        let s = self.queue(topic);
        s.set("handler", json!({ "type": "http", "url": s.handler.url() }));
        s
    }

    pub fn bare_loop(&self, topic: &Topic) -> Timing {
        time_bare(&["consume", self.kafka.brokers(), &topic.name], topic.messages())
    }
}

/// The command for one of the [`Bare`](crate::bare::Bare) sides.
pub fn bare(arguments: &[&str]) -> Command {
    let mut command = command(std::env::current_exe().unwrap());
    command.args(arguments);
    command
}

/// Times a bare side from its start to its exit.
pub fn time_bare(arguments: &[&str], messages: u64) -> Timing {
    let start = Instant::now();
    let process = Process::spawn(arguments[0], bare(arguments).arg(messages.to_string()));
    process.wait_within(RUN_LIMIT).assert_code(0);
    Timing { messages, elapsed: start.elapsed(), cpu: process.cpu_time() }
}

/// Times `offramp run --until-drained` from its start to its exit, with Redis's CPU counted.
pub fn time_drain(s: &Scenario, messages: u64) -> Timing {
    time_drain_with(s, &[], messages)
}

pub fn time_drain_with(s: &Scenario, flags: &[&str], messages: u64) -> Timing {
    let start = Instant::now();
    let process = s.start(&[&["run", "--until-drained"], flags].concat());
    process.wait_within(RUN_LIMIT).assert_code(0);
    let timing = Timing { messages, elapsed: start.elapsed(), cpu: cpu_with_redis(s, &process) };
    assert_finished(s, messages);
    timing
}

pub fn cpu_with_redis(s: &Scenario, offramp: &Process) -> Duration {
    offramp.cpu_time() + s.redis.process().cpu_time()
}

pub fn is_committed(s: &Scenario) -> bool {
    (0..).zip(s.kafka.ends(&s.topic)).all(|(partition, end)| s.committed(partition) == Some(end))
}

pub fn assert_finished(s: &Scenario, messages: u64) {
    let status = s.status();
    let skipped: u64 = status.skipped_total.values().filter_map(|count| count.as_u64()).sum();
    assert_eq!((status.done_total + skipped, status.dead_total), (messages, 0), "finished, dead");
    assert!(is_committed(s), "not every message was committed");
}

/// Leaves the queue only about so many of the topic's last messages, and returns how many exactly.
pub fn skip_to_last(s: &Scenario, topic: &Topic, messages: u64) -> u64 {
    let mut left = 0;
    for (partition, &end) in (0..).zip(&topic.ends) {
        let share = (messages as i64 / i64::from(PARTITIONS)).min(end);
        s.group.commit(&topic.name, partition, end - share);
        left += share as u64;
    }
    left
}
