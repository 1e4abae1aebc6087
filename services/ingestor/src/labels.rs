//! Works out what the scheduler needs to know of a record, and the form in which it is staged.

use std::time::SystemTime;

use offramp_config::Queue;
use offramp_core::{
    Invalid, Label, Order, Partition, Priority, PriorityRules, Timestamp, TraceContext, key_hash,
};
use offramp_protocol::letter::DeadLetterHeaders;
use offramp_protocol::{Record, RecordWriter};
use offramp_runtime::{Tracer, message_attributes, parse_traceparent};

use crate::due::{due, has_own_delay};
use crate::oversized;

/// See [`offramp_core::IndexEntry`].
#[derive(Debug)]
pub(crate) struct Labels {
    pub priority: Priority,
    pub key: u64,
    pub due: Timestamp,
    /// Why it must not run at all.
    pub invalid: Option<Invalid>,
}

/// Labels the records of one partition.
pub(crate) struct Labeller<'a> {
    queue: &'a Queue,
    partition: &'a Partition,
    is_redrive: bool,
    pub of_topic: Priority,
    now: Timestamp,
    origin: Vec<u8>,
    stub_headers: RecordWriter,
}

impl<'a> Labeller<'a> {
    pub fn new(queue: &'a Queue, partition: &'a Partition, now: Timestamp) -> Self {
        let (is_redrive, of_topic) =
            (*partition.topic == queue.redrive_topic, queue.rules.of_topic(&partition.topic));
        let (origin, stub_headers) = Default::default();
        Self { queue, partition, is_redrive, of_topic, now, origin, stub_headers }
    }

    /// The record's priority under rules that need not be the queue's.
    pub fn priority_under(&self, rules: &PriorityRules, record: &Record<'_>) -> Priority {
        label(rules, record, self.letter(record).as_ref(), rules.of_topic(&self.partition.topic))
            .priority
    }

    /// Returns the record as it is to be staged, its labels, and whether it asked for a priority that
    /// does not exist.
    #[inline]
    pub fn read<'r>(&'r mut self, record: Record<'r>) -> (Record<'r>, Labels, bool) {
        let letter = self.letter(&record);
        let Label { priority, unknown } =
            label(&self.queue.rules, &record, letter.as_ref(), self.of_topic);
        // Under `order = "auto"` a message with its own delay leaves its key's order. A redriven
        // message is not delayed again, so it keeps its place.
        let is_unordered =
            self.queue.order == Order::Auto && letter.is_none() && has_own_delay(&record);
        let key = key_hash(record.key.filter(|_| !is_unordered));
        let (record, due) = self.convert(record, letter);
        let (due, invalid) = due.map_or_else(|why| (Timestamp(0), Some(why)), |due| (due, None));
        (record, Labels { priority, key, due, invalid }, unknown)
    }

    /// Returns a record that was read before as it is to be staged. It keeps the labels that it got
    /// then, since its due time may have been counted from that moment.
    #[inline]
    pub fn read_again<'r>(&'r mut self, record: Record<'r>, known: Labels) -> (Record<'r>, Labels) {
        let letter = self.letter(&record);
        let (record, due) = self.convert(record, letter);
        (record, Labels { invalid: known.invalid.or(due.err()), ..known })
    }

    /// A record that has an origin was taken out of its letter before it was copied.
    #[inline]
    fn letter<'r>(&self, record: &Record<'r>) -> Option<DeadLetterHeaders<'r>> {
        let is_letter = self.is_redrive && record.origin.is_none();
        if is_letter { DeadLetterHeaders::read(record.headers) } else { None }
    }

    #[inline]
    fn convert<'r>(
        &'r mut self,
        record: Record<'r>,
        letter: Option<DeadLetterHeaders<'r>>,
    ) -> (Record<'r>, Result<Timestamp, Invalid>) {
        let record = letter.map_or(record, |of| of.original_record(record, &mut self.origin));
        match oversized::size_if_refused(&record) {
            Some(bytes) => oversized::stub(record, bytes, &mut self.stub_headers),
            None if record.origin.is_some() => (record, Ok(Timestamp(0))),
            None => (
                record,
                due(&record, self.queue.delay, self.now).map_err(|error| Invalid::Header { error }),
            ),
        }
    }
}

#[inline]
fn label(
    rules: &PriorityRules,
    record: &Record<'_>,
    letter: Option<&DeadLetterHeaders<'_>>,
    of_topic: Priority,
) -> Label {
    if let Some(letter) = letter {
        return Label { priority: rules.level(letter.priority), unknown: false };
    }
    rules.label(
        rules.header.as_deref().and_then(|name| record.headers.get(name)),
        record.value,
        of_topic,
    )
}

/// Records the `stage` span if the record is to be traced. Its `traceparent` header decides that;
/// without one, the configured fraction of records is sampled. `written` is its timestamp in the
/// partition that it was read from.
#[inline]
pub(crate) fn sample(
    (tracer, queue): (&Tracer, &Queue),
    partition: &Partition,
    (record, written): (&Record<'_>, i64),
) -> Option<TraceContext> {
    if !tracer.enabled() {
        return None;
    }
    let (parent, sampled) = record.headers.get("traceparent").and_then(parse_traceparent).unzip();
    if fastrand::f64() >= tracer.chance(sampled) {
        return None;
    }
    let now = SystemTime::now();
    let written = u64::try_from(written).map_or(now, |written| now.min(Timestamp(written).into()));
    let attributes = message_attributes("stage", &queue.group, partition, record.position());
    Some(tracer.record("stage", parent, written, now, attributes, None))
}
