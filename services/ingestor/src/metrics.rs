//! The ingestor's metrics, recorded for each request that Redis has accepted.

use offramp_config::Queue;
use offramp_core::{BatchIndex, Priority, Timestamp};
use offramp_protocol::Record;
use offramp_runtime::{Context, Counter, Gauge, Histogram};
use offramp_store::StageRequest;

pub(crate) struct Metrics<'a> {
    queue: &'a Queue,
    /// One for each priority level that is configured now. Counting batches from older rules under
    /// these too keeps the number of label values bounded.
    levels: Vec<PriorityMetrics>,
    bytes: Counter,
    fetched: Counter,
    unreadable: Counter,
    filtered: Counter,
    partitions: Gauge,
}

struct PriorityMetrics {
    messages: Counter,
    unread: Histogram,
}

impl<'a> Metrics<'a> {
    pub fn new(cx: &Context, queue: &'a Queue) -> Self {
        let (metrics, name) = (&cx.metrics, ("queue", queue.name.as_str()));
        let level = |level: &String| {
            let labels = [name, ("priority", level.as_str())];
            let unread = "From the timestamp of a batch's first record to its staging";
            PriorityMetrics {
                messages: metrics.counter("ingested", "Messages staged or set aside", &labels),
                unread: metrics.histogram("unread_seconds", unread, &labels),
            }
        };
        Self {
            queue,
            levels: queue.rules.levels.iter().map(level).collect(),
            bytes: metrics.counter("ingested_bytes", "Bytes of the messages staged", &[name]),
            fetched: metrics.counter("fetched", "Messages staged after being set aside", &[name]),
            unreadable: metrics.counter(
                "unreadable_fields",
                "Messages with a field that could not be read",
                &[name],
            ),
            filtered: metrics.counter(
                "skipped",
                "Records finished without running",
                &[name, ("reason", "filtered")],
            ),
            partitions: metrics.gauge("ingestor_partitions", "Partitions being read", &[name]),
        }
    }

    pub fn stored(&self, StageRequest { batches, announcement, moved, .. }: &StageRequest) {
        if let Some((_, position)) = moved {
            self.unreadable.inc_by(position.unreadable.count);
            self.filtered.inc_by(position.filtered);
        }
        for (index, payloads) in batches {
            self.bytes.inc_by(payloads.len() as u64);
            match announcement.fetched.contains(&index.id.batch) {
                true => _ = self.fetched.inc_by(index.entries.len() as u64),
                false => self.staged(index, payloads),
            }
        }
        let mut counts = [0; Priority::LIMIT];
        announcement.entries.iter().for_each(|entry| counts[entry.priority.index()] += 1);
        self.levels.iter().zip(counts).for_each(|(level, count)| _ = level.messages.inc_by(count));
    }

    fn staged(&self, index: &BatchIndex, payloads: &[u8]) {
        let mut counts = [0; Priority::LIMIT];
        index
            .entries
            .iter()
            .for_each(|entry| counts[entry.priority.index() % Priority::LIMIT] += 1);
        let first = index.entries.first().and_then(|entry| payloads.get(..entry.bytes as usize));
        let written =
            first.and_then(|first| u64::try_from(Record::read(first).ok()?.timestamp).ok());
        for (name, count) in index.levels.iter().zip(counts).filter(|(_, count)| *count > 0) {
            let level = &self.levels[self.queue.rules.level(name).index()];
            level.messages.inc_by(count);
            if let Some(written) = written {
                level.unread.observe_n(index.staged_at.since(Timestamp(written)), count);
            }
        }
    }

    pub fn set_partitions(&self, partitions: usize) {
        self.partitions.set(partitions as f64);
    }
}
