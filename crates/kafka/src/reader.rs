//! Reading records from given offsets, outside any group.
//!
//! It uses librdkafka's batch call and raw headers: rdkafka's safe way costs more for each record,
//! and panics on a header name that is not UTF-8.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::CStr;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use offramp_config::Kafka;
use offramp_core::{Offset, Partition};
use rdkafka::TopicPartitionList;
use rdkafka::bindings as sys;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tokio::sync::Notify;

use crate::admin::{Owned, c_string, slice, text};
use crate::client::{
    LastError, METADATA_REFRESH_MILLIS, creation_error, outsider_config, set_default,
};
use crate::{Error, unpacking};

/// How many records are taken from librdkafka at once.
const GULP: usize = 512;
/// What the queues of one process fetch ahead between them.
const PROCESS_AHEAD_KIB: usize = 64 << 10;

/// A consumer of partitions that it is told, with a bounded amount fetched ahead.
pub struct Reader {
    // Declared, and so dropped, before the consumer that owns their memory.
    taken: VecDeque<FetchedRecord>,
    queue: Owned<sys::rd_kafka_queue_t>,
    consumer: BaseConsumer<LastError>,
}

// SAFETY: librdkafka's queues and messages may be used and freed on any thread.
unsafe impl Send for Reader {}
// SAFETY: the methods that take `&self` call only what librdkafka makes thread-safe.
unsafe impl Sync for Reader {}

/// What comes next in a partition.
pub enum Item<'a> {
    Record(&'a FetchedRecord),
    /// Everything below this offset has been read, transaction markers and gaps too.
    End(Offset),
    /// The offset is not in the log. Reading has stopped. If a new leader has cut the log short, it
    /// may be known from which offset on the log is another.
    OutOfRange {
        diverged: Option<Offset>,
    },
    /// Reading goes on trying.
    Failed(String),
}

/// A record as librdkafka has it.
pub struct FetchedRecord(NonNull<sys::rd_kafka_message_t>);

impl Reader {
    /// `group` is only named, never joined. `arrived` is notified when there is something to read.
    /// The more `queues` its process reads, the less it fetches ahead.
    pub fn new(
        kafka: &Kafka,
        group: &str,
        queues: usize,
        arrived: Arc<Notify>,
    ) -> Result<Self, Error> {
        let mut config = outsider_config(kafka)?;
        set_default(&mut config, "topic.metadata.refresh.interval.ms", METADATA_REFRESH_MILLIS);
        config.set("group.id", group).set("enable.auto.commit", "false");
        config.set("enable.auto.offset.store", "false").set("auto.offset.reset", "error");
        config.set("enable.partition.eof", "true").set("allow.auto.create.topics", "false");
        // The batch call would print connection errors by itself; `Cluster` reports them better.
        config.set_log_level(RDKafkaLogLevel::Emerg);
        let ahead_kib = (PROCESS_AHEAD_KIB / queues.max(1)).clamp(1 << 10, 16 << 10);
        set_default(&mut config, "queued.max.messages.kbytes", ahead_kib);
        if config.get("message.max.bytes").is_none() {
            set_default(&mut config, "fetch.max.bytes", (ahead_kib / 4).max(1 << 10) << 10);
        }
        // A batch above this, packed or unpacked, is fetched and refused for ever, and the broker's
        // other partitions wait with it. The default is less than brokers accept.
        set_default(&mut config, "receive.message.max.bytes", i32::MAX);
        // The default would stop for a second whenever that much is fetched ahead.
        set_default(&mut config, "fetch.queue.backoff.ms", 10);
        // A partition whose batches were put off, see `unpacking`, waits this long.
        set_default(&mut config, "fetch.error.backoff.ms", 100);
        // A partition that is added waits for the fetch in flight.
        set_default(&mut config, "fetch.wait.max.ms", 250);
        let mut consumer: BaseConsumer<_> =
            config.create_with_context(LastError::default()).map_err(creation_error)?;
        consumer.set_nonempty_callback(move || arrived.notify_one());
        // SAFETY: a consumer with a group id has this queue, and the handle is ours to free.
        let queue = unsafe {
            Owned::new(
                sys::rd_kafka_queue_get_consumer(consumer.client().native_ptr()),
                sys::rd_kafka_queue_destroy,
            )
        };
        Ok(Self { taken: VecDeque::new(), queue, consumer })
    }

    /// Starts on partitions that it is not reading.
    pub fn start(&mut self, partitions: &[(Partition, Offset)]) -> Result<(), Error> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in partitions {
            let offset = rdkafka::Offset::Offset(*offset);
            list.add_partition_offset(&partition.topic, partition.number, offset)
                .map_err(failed)?;
        }
        if partitions.is_empty() {
            Ok(())
        } else {
            self.consumer.incremental_assign(&list).map_err(failed)
        }
    }

    /// Stops on partitions that it is reading, and forgets what it has fetched of them.
    pub fn stop(&mut self, partitions: &[Partition]) -> Result<(), Error> {
        if partitions.is_empty() {
            return Ok(());
        }
        let mut list = TopicPartitionList::new();
        for partition in partitions {
            list.add_partition(&partition.topic, partition.number);
        }
        self.taken
            .retain(|fetched| fetched.source().is_some_and(|source| !partitions.contains(&source)));
        self.consumer.incremental_unassign(&list).map_err(failed)
    }

    /// The partition of the next item, if one has arrived.
    pub fn next_partition(&mut self) -> Option<Partition> {
        loop {
            match self.front()?.source() {
                // An error of the connection as a whole.
                None => drop(self.taken.pop_front()),
                source => return source,
            }
        }
    }

    /// Hands over items of the next partition, until another's come or `visit` returns false.
    pub fn read(&mut self, mut visit: impl FnMut(Item<'_>) -> bool) {
        let Some(first) = self.front().map(FetchedRecord::handle) else { return };
        while let Some(fetched) = self.front().filter(|fetched| fetched.handle() == first) {
            let more = fetched.item().is_none_or(&mut visit);
            self.taken.pop_front();
            if !more {
                return;
            }
        }
    }

    /// The partition's high watermark as of the last fetch.
    pub fn known_end(&self, partition: &Partition) -> Option<Offset> {
        let (client, topic) = (self.consumer.client().native_ptr(), c_string(&partition.topic));
        let (mut low, mut high) = (-1, -1);
        // SAFETY: it only writes the two numbers.
        unsafe {
            sys::rd_kafka_get_watermark_offsets(
                client,
                topic.as_ptr(),
                partition.number,
                &raw mut low,
                &raw mut high,
            )
        };
        (high >= 0).then_some(high)
    }

    #[inline]
    fn front(&mut self) -> Option<&FetchedRecord> {
        if self.taken.is_empty() {
            self.gulp();
        }
        self.taken.front()
    }

    fn gulp(&mut self) {
        let mut messages = [null_mut(); GULP];
        // SAFETY: it writes at most `GULP` messages, which are then ours.
        let count = unsafe {
            sys::rd_kafka_consume_batch_queue(self.queue.0, 0, messages.as_mut_ptr(), GULP)
        };
        let messages = &messages[..usize::try_from(count).unwrap_or(0)];
        self.taken.extend(
            messages.iter().filter_map(|&message| NonNull::new(message).map(FetchedRecord)),
        );
    }
}

fn failed(error: KafkaError) -> Error {
    Error::Other { what: "assigning partitions".to_owned(), reason: error.to_string() }
}

/// librdkafka gives the place where a log was cut only in its words.
fn divergence(why: &str) -> Option<Offset> {
    let (_, rest) = why.split_once("log truncation detected")?.1.split_once("end offset is ")?;
    rest.split(' ').next()?.parse().ok()
}

impl FetchedRecord {
    #[inline]
    pub fn offset(&self) -> Offset {
        self.raw().offset
    }

    /// The epoch of the leader that wrote it, if the broker says.
    pub fn leader_epoch(&self) -> Option<i32> {
        // SAFETY: the message is live.
        Some(unsafe { sys::rd_kafka_message_leader_epoch(self.0.as_ptr()) }).filter(|&n| n >= 0)
    }

    /// Milliseconds since 1970, or -1.
    #[inline]
    pub fn timestamp(&self) -> i64 {
        // SAFETY: the message is live, and the kind of timestamp may be left out.
        unsafe { sys::rd_kafka_message_timestamp(self.0.as_ptr(), null_mut()) }
    }

    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        // SAFETY: the bytes live as long as the message.
        unsafe { nullable(self.raw().key.cast(), self.raw().key_len) }
    }

    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        // SAFETY: as for the key.
        unsafe { nullable(self.raw().payload.cast(), self.raw().len) }
    }

    /// Names and values, in order.
    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let mut headers = null_mut();
        // SAFETY: the message is live. Without headers the pointer stays null.
        let count = unsafe {
            sys::rd_kafka_message_headers(self.0.as_ptr(), &raw mut headers);
            if headers.is_null() { 0 } else { sys::rd_kafka_header_cnt(headers) }
        };
        (0..count).map(move |index| {
            let (mut name, mut value, mut size) = (null(), null(), 0);
            // SAFETY: the index is in range, and the message owns the headers.
            unsafe {
                sys::rd_kafka_header_get_all(
                    headers,
                    index,
                    &raw mut name,
                    &raw mut value,
                    &raw mut size,
                );
                (CStr::from_ptr(name).to_bytes(), nullable(value.cast(), size))
            }
        })
    }

    #[inline]
    fn raw(&self) -> &sys::rd_kafka_message_t {
        // SAFETY: the message is ours until it is dropped.
        unsafe { self.0.as_ref() }
    }

    /// Tells partitions apart without comparing names.
    #[inline]
    fn handle(&self) -> (usize, i32) {
        (self.raw().rkt.addr(), self.raw().partition)
    }

    fn source(&self) -> Option<Partition> {
        let raw = self.raw();
        // SAFETY: the message keeps its topic alive.
        let topic = || unsafe { text(sys::rd_kafka_topic_name(raw.rkt)) };
        (!raw.rkt.is_null() && raw.partition >= 0).then(|| Partition::new(topic(), raw.partition))
    }

    #[inline]
    fn item(&self) -> Option<Item<'_>> {
        if self.raw().err == sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR {
            return Some(Item::Record(self));
        }
        // SAFETY: the text lives as long as the message.
        let why = || unsafe { text(sys::rd_kafka_message_errstr(self.0.as_ptr())) };
        Some(match self.raw().err.into() {
            code if unpacking::has_put_off(code) => return None,
            RDKafkaErrorCode::PartitionEOF => Item::End(self.offset()),
            RDKafkaErrorCode::AutoOffsetReset
            | RDKafkaErrorCode::OffsetOutOfRange
            | RDKafkaErrorCode::LogTruncation => Item::OutOfRange { diverged: divergence(&why()) },
            _ => Item::Failed(why()),
        })
    }
}

impl Drop for FetchedRecord {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the message is ours, and nothing borrows it any more.
        unsafe { sys::rd_kafka_message_destroy(self.0.as_ptr()) }
    }
}

/// # Safety
/// As for [`slice`].
#[inline]
unsafe fn nullable<'a>(first: *const u8, size: usize) -> Option<&'a [u8]> {
    // SAFETY: promised by the caller.
    (!first.is_null()).then(|| unsafe { slice(first, size) })
}

#[cfg(test)]
mod tests {
    use super::divergence;

    #[test]
    fn a_truncation_is_told_from_an_offset_that_is_out_of_range() {
        let cut = "Partition log truncation detected at offset 100 (leader epoch 0): \
                   broker end offset is 90 (offset leader epoch 0). Reset to INVALID.";
        assert_eq!(divergence(cut), Some(90));
        assert_eq!(divergence("fetch failed: Broker: Offset out of range (broker 1)"), None);
    }
}
