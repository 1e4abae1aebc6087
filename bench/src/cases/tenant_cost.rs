//! What tenants cost in time and memory, with the `noop` handler.

use std::thread;
use std::time::Duration;

use offramp_tests::{Record, Scenario};

use super::footprint::mib;
use super::{growth, throughput};
use crate::bench::{Bench, time_drain};
use crate::report::{Figures, Row, Target};
use crate::topics::{MESSAGE_BYTES, PARTITIONS, Topic};

pub fn noop(bench: &Bench) -> Vec<Row> {
    let topic = topic(bench, 1_000, bench.messages);
    let rounds = bench.rounds(|| {
        let without = time_drain(&bench.queue(&topic.name), topic.messages());
        (time_drain(&queue(bench, &topic.name), topic.messages()), without)
    });
    let case = "`noop`, 1,000 tenants named in the JSON value";
    vec![throughput::compare(case, "the same queue without `tenant`", &rounds, 0.7)]
}

pub fn growth(bench: &Bench) -> Vec<Row> {
    let topics = [10_000, 100_000].map(|tenants| topic(bench, tenants, bench.messages * 2 / 5));
    let case = "Tenants, 10,000 → 100,000; 2/5 of the backlog";
    let mut rows = growth::compare(bench, case, |times| {
        let topic = &topics[usize::from(times > 1)];
        growth::drain(&queue(bench, &topic.name), topic.messages())
    });
    let rounds = bench.rounds(|| memory_left(bench));
    rows.extend([
        // Any entry in a map, with its name, takes several times this.
        Row::new(
            "A second million tenants come and go: growth of the process's peak, for each",
            Figures::of(&rounds, " bytes", |round| round.0),
            Target::AtMost(16.0),
        ),
        Row::new(
            "The same, afterwards: Redis's growth",
            Figures::of(&rounds, " MiB", |round| round.1),
            Target::AtMost(2.0),
        ),
    ]);
    rows
}

/// Runs groups of new tenants with one message each, one group after another. Gives by how many
/// bytes for each tenant the process has grown since the first half of them, and Redis's growth in MiB.
fn memory_left(bench: &Bench) -> (f64, f64) {
    const GROUP: u64 = 50_000;
    const FIRST_GROUPS: u64 = 20;
    const LATER_GROUPS: u64 = 20;
    let s = queue(bench, &bench.empty_topic());
    let (empty, process) = (s.redis.used_memory_bytes(), s.run());
    let run_group = |group: u64| {
        let tenants = group * GROUP..(group + 1) * GROUP;
        s.send(tenants.clone().map(|number| Record::new(format!(r#"{{"tenant":"t-{number}"}}"#))));
        s.await_status("the group done", |queue| queue.done_total == tenants.end);
    };
    let peak = || process.peak_memory_bytes().expect("it still runs");
    (0..FIRST_GROUPS).for_each(run_group);
    let before = peak();
    (FIRST_GROUPS..FIRST_GROUPS + LATER_GROUPS).for_each(run_group);
    let bytes_each = (peak() - before) as f64 / (LATER_GROUPS * GROUP) as f64;
    // Redis trims its clients' buffers only after they have been idle for two seconds.
    thread::sleep(Duration::from_secs(4));
    (bytes_each, mib(s.redis.used_memory_bytes()) - mib(empty))
}

fn queue(bench: &Bench, topic: &str) -> Scenario {
    let s = bench.queue(topic);
    s.set("tenant.field", "/tenant");
    s
}

/// Each message is of a random tenant, which its JSON names among other fields. The first reading is
/// not counted: it warms the broker and the page cache.
fn topic(bench: &Bench, tenants: u32, messages: u64) -> Topic {
    let name = format!("offramp-bench-{tenants}-tenants-{messages}");
    let topic = Topic::load_with(&bench.kafka, name, PARTITIONS, messages, |producer, name| {
        let mut random = fastrand::Rng::with_seed(1);
        for number in 0..messages {
            let tenant = format!("tenant-{}", random.u32(..tenants));
            let start = format!(
                r#"{{"id":{number},"type":"order.paid","tenant":"{tenant}","order":{{"cents":1999}},"note":""#
            );
            let value = format!(r#"{start:x<width$}"}}"#, width = MESSAGE_BYTES - 2);
            producer.enqueue(name, &Record::new(value).key(tenant));
        }
        producer.flush();
    });
    bench.bare_loop(&topic);
    topic
}
