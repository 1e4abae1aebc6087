//! How fast a filter passes over records that it leaves out.

use offramp_tests::Record;
use serde_json::json;

use super::throughput;
use crate::bench::{Bench, time_drain};
use crate::report::Row;
use crate::topics::{MESSAGE_BYTES, PARTITIONS, Topic};

pub fn drops_most(bench: &Bench) -> Vec<Row> {
    let name = format!("offramp-bench-filter-{}", bench.messages);
    let topic =
        Topic::load_with(&bench.kafka, name, PARTITIONS, bench.messages, |producer, name| {
            let mut random = fastrand::Rng::with_seed(1);
            for number in 0..bench.messages {
                let kind = if random.u8(..100) == 0 { "paid" } else { "seen" };
                let start =
                    format!(r#"{{"id":{number},"type":"{kind}","order":{{"cents":1999}},"note":""#);
                let value = format!(r#"{start:x<width$}"}}"#, width = MESSAGE_BYTES - 2);
                let key = random.u32(..10_000).to_string();
                producer.enqueue(name, &Record::new(value).key(key).header("type", kind));
            }
            producer.flush();
        });
    // The first reading warms the broker and the page cache.
    bench.bare_loop(&topic);
    let compare = |field: &str| {
        let rounds = bench.rounds(|| {
            let (bare, s) = (bench.bare_loop(&topic), bench.queue(&topic.name));
            s.set("filter", json!({ "only": { field: "paid" } }));
            (time_drain(&s, topic.messages()), bare)
        });
        let case = format!("A filter on `{field}` that drops 99%");
        throughput::compare(&case, "bare poll loop", &rounds, 0.8)
    };
    ["header:type", "/type"].map(compare).into()
}
