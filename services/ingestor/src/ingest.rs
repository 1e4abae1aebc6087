//! Turns one partition's Kafka records into batches that are ready to be staged in Redis.
//!
//! The partition has cursors, which hold the offsets that each priority has yet to stage. A pass
//! reads on from one reader's position, gives each record its priority, due time and key hash, and
//! moves the cursors of the priorities that have room. Room is counted by account: each priority
//! level has its own part of `max_staged`.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use offramp_config::Queue;
use offramp_core::{
    Budget, CursorRules, Cursors, IngestPosition, Invalid, Label, Offset, Order, Partition,
    Priority, PriorityRules, ReadEnd, Timestamp, Token, TraceContext, key_hash,
};
use offramp_kafka::{FetchedRecord, ReadItem, Reader};
use offramp_protocol::letter::DeadLetterHeaders;
use offramp_protocol::{Headers, ParkedCopy, Record, RecordWriter};
use offramp_runtime::{Tracer, message_attributes, parse_traceparent};
use offramp_store::{StageRequest, new_token};

use crate::batch_builder::{BatchBuilder, RecordLabels};
use crate::due::{due, has_own_delay};
use crate::oversized;
use crate::readers::ReaderPosition;

/// How many records one pass looks at, so that it ends even if it stages none.
const PASS_RECORDS: usize = 4096;

pub(crate) struct PartitionIngest {
    pub partition: Partition,
    /// These are ahead of the cursors in Redis by the records that are in `builder`.
    pub cursors: Cursors,
    token: Token,
    builder: BatchBuilder,
    /// The partition has changed since it was last sent to Redis.
    pub moved: bool,
    /// Whether the prioritizer was last told to expect more records of the topic's own priority.
    pub more_coming: bool,
    /// A reader has met the end of the log at this offset.
    pub end: Option<Offset>,
    /// Nothing is staged from this offset on: the partition is paused, or being drained.
    pub limit: Offset,
    /// When a reader last got a record, or last regained room to read.
    pub last_read: Instant,
    pub could_read: bool,
    unknown_priorities: u64,
    /// A leader epoch whose log is known to hold all that was read before it.
    pub checked_epoch: Option<i32>,
    /// While copies of expired records are being staged: those that are left, in the order of their
    /// offsets, and the start of the log. No reader runs meanwhile.
    pub expired: Option<(VecDeque<ParkedCopy>, Offset)>,
}

/// The settings, buffers and budget that the passes over all partitions share.
pub(crate) struct ReadContext<'a> {
    pub queue: &'a Queue,
    pub tracer: &'a Tracer,
    pub writer: &'a mut RecordWriter,
    pub budget: &'a mut Budget,
    pub batch_bytes: u64,
    pub now: Timestamp,
}

/// How many records a pass has looked at, how many bytes it has added, and why it failed.
#[derive(Default)]
pub(crate) struct PassResult {
    pub records: usize,
    pub bytes: u64,
    pub error: Option<ReadError>,
}

pub(crate) enum ReadError {
    OutOfRange,
    /// The next record is of this later leader epoch, whose leader may have truncated the log.
    NewLeader(i32),
    Failed(String),
}

impl PartitionIngest {
    pub fn new(
        partition: Partition,
        stored: Cursors,
        token: Token,
        cursor_rules: &CursorRules,
        limit: Offset,
    ) -> Self {
        let mut cursors = stored;
        cursors.relabel(cursor_rules);
        let builder = BatchBuilder::new(partition.clone(), cursors.epoch);
        Self {
            partition,
            cursors,
            token,
            builder,
            moved: false,
            more_coming: true,
            end: None,
            limit,
            last_read: Instant::now(),
            could_read: true,
            unknown_priorities: 0,
            checked_epoch: None,
            expired: None,
        }
    }

    /// Reads about one batch's worth of records from `position`, for every account that has room.
    pub fn pass(
        &mut self,
        reader: &mut Reader,
        ReaderPosition { start, next: position }: &mut ReaderPosition,
        context: &mut ReadContext<'_>,
    ) -> PassResult {
        let Self { partition, cursors, builder, end, unknown_priorities, checked_epoch, .. } = self;
        let (queue, from, limit) = (context.queue, *position, self.limit);
        let (is_redrive, mut origin) = (*partition.topic == queue.redrive_topic, Vec::new());
        let mut stub_headers = RecordWriter::default();
        let pass = cursors
            .begin(&partition.topic, from, |account| context.budget.has_room(partition, account));
        let topic_account = queue.rules.of_topic(&partition.topic);
        let (mut passed, mut spent) = (PassResult::default(), [0; Priority::LIMIT]);
        reader.read(|item| {
            let fetched = match item {
                ReadItem::Record(fetched) if fetched.offset() >= *position => fetched,
                ReadItem::Record(_) => return true,
                ReadItem::End(offset) => {
                    (*position, *end) = (offset.max(*position), Some(offset));
                    return true;
                }
                ReadItem::OutOfRange { .. } => {
                    return passed.error.replace(ReadError::OutOfRange).is_some();
                }
                ReadItem::Failed(why) => {
                    return passed.error.replace(ReadError::Failed(why)).is_some();
                }
            };
            let (offset, leader_epoch) = (fetched.offset(), fetched.leader_epoch());
            // librdkafka notices a truncation by itself, but only of what this reader has read.
            if let (Some(epoch), Some(read)) = (leader_epoch, cursors.read_end)
                && epoch > read.leader_epoch
                && (*start >= read.offset || offset < read.offset)
                && *checked_epoch != leader_epoch
            {
                return passed.error.replace(ReadError::NewLeader(epoch)).is_some();
            }
            *position = offset + 1;
            passed.records += 1;
            if *position > limit {
                return false;
            }
            if cursors.read_end.is_none_or(|read| read.offset <= offset) {
                cursors.read_end =
                    leader_epoch.map(|leader_epoch| ReadEnd { offset: *position, leader_epoch });
            }
            let (headers, value) = (context.writer.headers(fetched.headers()), fetched.value());
            let letter = if is_redrive { DeadLetterHeaders::read(headers) } else { None };
            let label = |rules: &PriorityRules, topic| {
                if let Some(letter) = &letter {
                    return Label { priority: rules.level(letter.priority), unknown: false };
                }
                rules.label(
                    rules.header.as_deref().and_then(|name| headers.get(name)),
                    value,
                    topic,
                )
            };
            if let Some(admitted) = cursors.admit(&pass, offset, label) {
                let (label, cursor_rules) = (admitted.label, admitted.cursor_rules);
                let trace = sample(context.tracer, queue, partition, fetched, headers);
                let (timestamp, key) = (fetched.timestamp(), fetched.key());
                let trace = trace.as_ref();
                let record = Record { offset, timestamp, trace, key, headers, value, origin: None };
                let (record, due) = match &letter {
                    Some(letter) => (letter.original_record(record, &mut origin), Ok(Timestamp(0))),
                    None => (
                        record,
                        due(&record, queue.delay, context.now)
                            .map_err(|error| Invalid::Header { error }),
                    ),
                };
                // Under `order = "auto"` a message with its own delay leaves its key's order. A
                // redriven message is not delayed again, so it keeps its place.
                let is_unordered =
                    queue.order == Order::Auto && letter.is_none() && has_own_delay(&record);
                let key = key_hash(key.filter(|_| !is_unordered));
                let (record, due) = match oversized::size_if_refused(&record) {
                    None => (record, due),
                    Some(bytes) => oversized::stub(record, bytes, &mut stub_headers),
                };
                let labels = RecordLabels { admitted, key, due };
                let bytes = builder.add(&record, labels, context.now, context.batch_bytes);
                // Under older cursor rules this may charge the wrong account. Redis's next reply
                // corrects the budget.
                spent[if cursor_rules.single_cursor { topic_account } else { label.priority }
                    .index()] += bytes;
                passed.bytes += bytes;
                *unknown_priorities += u64::from(label.unknown);
            }
            passed.bytes < context.batch_bytes && passed.records < PASS_RECORDS
        });
        for account in queue.rules.priorities().filter(|account| spent[account.index()] > 0) {
            context.budget.spend(partition, account, spent[account.index()]);
        }
        cursors.advance(pass, limit.min(*position));
        if *position > from {
            (self.moved, self.last_read) = (true, Instant::now());
        }
        passed
    }

    /// Stages about `most` bytes of the copies in [`Self::expired`], and returns how many it was.
    /// They need no room, since they were all in Redis at once before.
    pub fn stage_copies(&mut self, most: u64, context: &ReadContext<'_>) -> u64 {
        let Self { partition, cursors, builder, expired: Some((copies, log_start)), .. } = self
        else {
            return 0;
        };
        let mut bytes = 0;
        while bytes < most
            && let Some(ParkedCopy { message, payload, .. }) = copies.pop_front()
        {
            cursors.skip_to(message.offset);
            let pass = cursors.begin(&partition.topic, message.offset, |_| true);
            let label = |rules: &PriorityRules, _| Label {
                priority: rules.level(&message.level),
                unknown: false,
            };
            if let Some(admitted) = cursors.admit(&pass, message.offset, label) {
                let record = Record::read(&payload).expect("a decoded copy has a sound payload");
                let due = message.invalid.map_or(Ok(message.due), Err);
                let labels = RecordLabels { admitted, key: message.key, due };
                bytes += builder.add(&record, labels, context.now, context.batch_bytes);
            }
            cursors.advance(pass, message.offset + 1);
        }
        if copies.is_empty() {
            cursors.skip_to(*log_start);
            self.expired = None;
        }
        self.moved = true;
        bytes
    }

    /// Whether the whole log is staged, and no pause or drain would hold back new records.
    pub fn is_at_end(&self) -> bool {
        self.limit == Offset::MAX && self.end.is_some_and(|end| end <= self.cursors.slowest())
    }

    /// Takes this partition's batches and cursors for the next call to Redis.
    pub fn take_request(&mut self) -> StageRequest {
        let (partition, token) = (self.partition.clone(), self.token);
        let moved = std::mem::take(&mut self.moved).then(|| {
            self.token = new_token();
            let staged = IngestPosition {
                partition: partition.clone(),
                epoch: self.cursors.epoch,
                unstaged: self.cursors.unstaged(),
                more_coming: self.more_coming,
                unknown_priorities: std::mem::take(&mut self.unknown_priorities),
            };
            (self.cursors.clone(), staged)
        });
        StageRequest { partition, token, next: self.token, moved, batches: self.builder.take() }
    }
}

/// Records the `stage` span if the record is to be traced. Its `traceparent` header decides that;
/// without one, the configured fraction of records is sampled.
#[inline]
fn sample(
    tracer: &Tracer,
    queue: &Queue,
    partition: &Partition,
    fetched: &FetchedRecord,
    headers: Headers<'_>,
) -> Option<TraceContext> {
    if !tracer.enabled() {
        return None;
    }
    let (parent, sampled) = headers.get("traceparent").and_then(parse_traceparent).unzip();
    if fastrand::f64() >= tracer.chance(sampled) {
        return None;
    }
    let now = SystemTime::now();
    let written = u64::try_from(fetched.timestamp())
        .map_or(now, |written| now.min(Timestamp(written).into()));
    let attributes = message_attributes("stage", &queue.group, partition, fetched.offset());
    Some(tracer.record("stage", parent, written, now, attributes, None))
}
