//! Dead letters: the original record, byte for byte, and headers that say what happened.

use offramp_core::{Letter, Partition};

use crate::{Record, instant};

pub const ID: &str = "offramp-id";
pub const QUEUE: &str = "offramp-queue";
pub const TOPIC: &str = "offramp-topic";
pub const PARTITION: &str = "offramp-partition";
pub const OFFSET: &str = "offramp-offset";
pub const TIMESTAMP: &str = "offramp-timestamp";
pub const FAILED_AT: &str = "offramp-failed-at";
pub const ATTEMPTS: &str = "offramp-attempts";
pub const REASON: &str = "offramp-reason";
pub const ERROR: &str = "offramp-error";

/// The headers that follow the record's own.
pub fn headers(
    id: String,
    queue: &str,
    partition: &Partition,
    record: &Record<'_>,
    letter: &Letter,
) -> [(&'static str, String); 10] {
    [
        (ID, id),
        (QUEUE, queue.to_owned()),
        (TOPIC, partition.topic.to_string()),
        (PARTITION, partition.number.to_string()),
        (OFFSET, record.offset.to_string()),
        (TIMESTAMP, record.timestamp.to_string()),
        (FAILED_AT, instant(letter.failed_at).to_string()),
        (ATTEMPTS, letter.attempts.to_string()),
        (REASON, letter.reason.name().to_owned()),
        (ERROR, letter.error.clone()),
    ]
}
