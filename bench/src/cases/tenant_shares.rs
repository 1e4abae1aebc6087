//! How tenants share the handler, as the handler sees it.

use std::ops::Range;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use offramp_tests::{Call, Record, Reply, Scenario, wait};
use serde_json::json;

use super::latency::send_evenly;
use crate::bare::{age_of_stamp, stamp};
use crate::bench::{Bench, RUN_LIMIT};
use crate::report::{Figures, Row, Target};
use crate::topics::{MESSAGE_BYTES, PARTITIONS, Topic};

/// The default `concurrency` of one worker.
const SLOTS: f64 = 32.0;
const HANDLER_MS: u64 = 50;
/// Together these exceed `max_staged`, and no tenant runs out of them within a round.
const BUSY_MESSAGES: u64 = 800_000;
const WARM_UP: Duration = Duration::from_secs(5);
const MEASURED: Duration = Duration::from_secs(15);

/// The calls of one run, and the span of time that counts.
struct Observed {
    calls: Vec<Call>,
    span: Range<Instant>,
}

pub fn flood(bench: &Bench) -> Vec<Row> {
    const QUIET_TENANTS: u32 = 49;
    const PROBES: u32 = 1_000;
    let probe = |number: u32| {
        let record = Record::new(stamp()).key(format!("probe-{number}"));
        let tenant = format!("quiet-{}", number % QUIET_TENANTS);
        record.header("tenant", tenant).partition(number as i32 % PARTITIONS)
    };
    let rounds = bench.rounds(|| {
        let topic = backlog(bench, &["flood"], bench.messages);
        let (s, (sender, probes)) = (queue(bench, &topic), mpsc::channel());
        s.handler.reply(move |call| {
            if !is_of(call, "flood") {
                sender.send(call.clone()).expect("every probe is awaited");
            }
            Reply::ok().after_ms(HANDLER_MS)
        });
        let next = || probes.recv_timeout(RUN_LIMIT).expect("a quiet tenant's message runs");
        let process = s.run();
        await_all_read(&s);
        // Each earlier round has left its probes in the topic.
        (bench.messages..topic.messages()).for_each(|_| drop(next()));

        let start = Instant::now();
        send_evenly(bench, &s.topic, PROBES, Duration::from_millis(10), probe);
        let observed = Observed::since(&s, start);
        let mut waits =
            Vec::from_iter((0..PROBES).map(|_| next()).map(|of| age_of_stamp(&of.body, of.time)));
        waits.sort_by(f64::total_cmp);
        assert!(s.status().set_aside > 0, "nothing was set aside: raise --messages");
        process.kill();
        (waits[waits.len() * 99 / 100] * 1e3, observed.slots(|_| true) / SLOTS * 100.0)
    });
    vec![
        Row::new(
            "49 quiet tenants behind one tenant's backlog, 50 ms handler: from produce to handler, \
             99th percentile",
            Figures::of(&rounds, " ms", |round| round.0),
            Target::AtMost(250.0),
        ),
        Row::new(
            "The same: slots that are busy",
            Figures::of(&rounds, "%", |round| round.1),
            Target::AtLeast(90.0),
        ),
    ]
}

pub fn times(bench: &Bench) -> Vec<Row> {
    let topic = backlog(bench, &["quick", "slow"], BUSY_MESSAGES);
    let rounds = bench.rounds(|| {
        let s = queue(bench, &topic);
        s.handler.reply(|call| Reply::ok().after_ms(if is_of(call, "slow") { 1_000 } else { 10 }));
        s.run();
        let observed = Observed::steady(&s);
        (observed.slots_of("slow"), observed.slots(|_| true))
    });
    vec![
        Row::new(
            "Two busy tenants whose calls take 10 ms and 1 s: distance from half of the handler time",
            Figures::of(&rounds, "%", |(slow, all)| distance(*slow, all / 2.0)),
            Target::AtMost(10.0),
        ),
        Row::new(
            "The same: slots that are busy",
            Figures::of(&rounds, "%", |(_, all)| all / SLOTS * 100.0),
            Target::None,
        ),
    ]
}

/// Without their limits, the capped and the limited tenant would each get 96 / 7 slots, which is
/// more than either limit allows.
pub fn limits(bench: &Bench) -> Vec<Row> {
    const WEIGHT: u32 = 4;
    const CAP: u32 = 8;
    const PER_SECOND: u32 = 100;
    let topic = backlog(bench, &["heavy", "light", "capped", "limited"], BUSY_MESSAGES);
    let rounds = bench.rounds(|| {
        let s = queue(bench, &topic);
        let overrides = json!({
            "heavy": { "weight": WEIGHT },
            "capped": { "concurrency": CAP },
            "limited": { "rate_limit": format!("{PER_SECOND}/s") },
        });
        s.set("tenant.overrides", overrides);
        s.handler.reply(|_| Reply::ok().after_ms(HANDLER_MS));
        s.run_without_workers();
        (0..3).for_each(|_| drop(s.run_only("worker")));
        s.await_status("three workers", |queue| queue.workers == 3);
        Observed::steady(&s)
    });
    let near = |case: &str, wanted: u32, figure: fn(&Observed) -> f64| {
        let figures = Figures::of(&rounds, "%", |round| distance(figure(round), wanted.into()));
        Row::new(case, figures, Target::AtMost(5.0))
    };
    // One round that exceeds the cap is enough, so each has the figure of the worst.
    let peak = rounds.iter().map(|round| round.most_at_once("capped")).max().unwrap_or(0);
    vec![
        near("Four busy tenants, three workers: distance from weights of 4 and 1", WEIGHT, |of| {
            of.slots_of("heavy") / of.slots_of("light")
        }),
        near(
            &format!("The same: distance from a `rate_limit` of {PER_SECOND}/s"),
            PER_SECOND,
            |of| of.starts_per_second("limited"),
        ),
        near(&format!("The same: mean distance from a `concurrency` of {CAP}"), CAP, |of| {
            of.slots_of("capped")
        }),
        Row::new(
            "The same: that tenant's most calls at once, in any round",
            Figures::of(&rounds, "", |_| peak.into()),
            Target::AtMost(CAP.into()),
        ),
    ]
}

/// These tenants take turns in every partition, and have 10,000 keys between them.
fn backlog(bench: &Bench, tenants: &[&str], messages: u64) -> Topic {
    let name = format!("offramp-bench-tenants-{}-{messages}", tenants.join("-"));
    Topic::load_with(&bench.kafka, name, PARTITIONS, messages, |producer, name| {
        let mut random = fastrand::Rng::with_seed(1);
        for (number, tenant) in (0..messages).zip(tenants.iter().cycle()) {
            let key = format!("{tenant}-{}", random.usize(..10_000 / tenants.len()));
            let record = Record::numbered(number).padded(MESSAGE_BYTES);
            producer.enqueue(name, &record.key(key).header("tenant", tenant));
        }
        producer.flush();
    })
}

/// A queue with tenants and the default order.
fn queue(bench: &Bench, topic: &Topic) -> Scenario {
    let s = bench.observed_queue(&topic.name);
    s.set("order", "auto").set("tenant.field", "header:tenant");
    s
}

fn is_of(call: &Call, tenant: &str) -> bool {
    call.record_headers()
        .iter()
        .any(|(name, value)| name == b"tenant" && value == tenant.as_bytes())
}

fn await_all_read(s: &Scenario) {
    wait::within(RUN_LIMIT, "the reader to reach the end", || {
        thread::sleep(Duration::from_millis(200));
        (s.status().unread == Some(0)).then_some(())
    });
}

/// In percent of what is wanted.
fn distance(figure: f64, wanted: f64) -> f64 {
    (figure / wanted - 1.0).abs() * 100.0
}

impl Observed {
    fn since(s: &Scenario, start: Instant) -> Self {
        Self { span: start..Instant::now(), calls: s.handler.calls() }
    }

    /// Watches a queue that has read its backlog, and has had time to settle.
    fn steady(s: &Scenario) -> Self {
        await_all_read(s);
        thread::sleep(WARM_UP);
        let start = Instant::now();
        thread::sleep(MEASURED);
        Self::since(s, start)
    }

    /// How many slots the chosen calls have filled on average.
    fn slots(&self, chosen: impl Fn(&Call) -> bool) -> f64 {
        let Range { start, end } = self.span;
        let within = |call: &Call| {
            call.ended.unwrap_or(end).min(end).saturating_duration_since(call.started.max(start))
        };
        let busy: Duration = self.calls.iter().filter(|call| chosen(call)).map(within).sum();
        busy.div_duration_f64(end - start)
    }

    fn slots_of(&self, tenant: &str) -> f64 {
        self.slots(|call| is_of(call, tenant))
    }

    fn starts_per_second(&self, tenant: &str) -> f64 {
        let counts = |call: &&Call| self.span.contains(&call.started) && is_of(call, tenant);
        let seconds = (self.span.end - self.span.start).as_secs_f64();
        self.calls.iter().filter(counts).count() as f64 / seconds
    }

    /// From the queue's start on, and not only within the span.
    fn most_at_once(&self, tenant: &str) -> i32 {
        let mut changes = Vec::new();
        for call in self.calls.iter().filter(|call| is_of(call, tenant)) {
            changes.push((call.started, 1));
            changes.extend(call.ended.map(|ended| (ended, -1)));
        }
        changes.sort_unstable();
        let (mut open, mut most) = (0, 0);
        for (_, change) in changes {
            open += change;
            most = most.max(open);
        }
        most
    }
}
