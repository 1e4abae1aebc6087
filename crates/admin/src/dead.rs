//! Lists and filters a queue's dead letters by scanning its dead-letter topic in Kafka.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use offramp_core::{Offset, Partition, Reason};
use offramp_kafka::{Error as KafkaError, FetchedRecord, OffsetRanges, Scan};
use offramp_protocol::RecordWriter;
use offramp_protocol::letter::DeadLetterHeaders;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{Admin, Error, OnProgress, Task, TaskProgress};

/// How much of a key or value a listed letter carries.
const EXCERPT_BYTES: usize = 2048;
const RECORDS_PER_READ: usize = 4096;

/// Which letters are meant. Every condition that is given must hold; the default takes all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LetterFilter {
    /// Failed at or after this.
    pub since: Option<Timestamp>,
    /// Failed before this.
    pub until: Option<Timestamp>,
    pub reason: Option<Reason>,
    /// A part of the error, in any letter case.
    pub error: Option<String>,
    /// Any of these message ids.
    pub ids: Vec<String>,
}

/// A position in the list of letters, for paging. It is written as opaque text, and stays valid
/// when newer letters arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LetterCursor {
    failed_at_millis: i64,
    pub(crate) partition: i32,
    pub(crate) offset: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LetterPage {
    /// How many letters match, on all pages, and how many of those are redriven already.
    pub total: u64,
    pub redriven: u64,
    /// The newest first.
    pub letters: Vec<DeadLetter>,
    /// Where the next page starts, if there is one.
    pub next: Option<LetterCursor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DeadLetter {
    pub id: String,
    pub topic: String,
    pub partition: i32,
    pub offset: Offset,
    pub timestamp: i64,
    pub priority: String,
    pub failed_at: Timestamp,
    pub attempts: u32,
    pub reason: String,
    pub error: String,
    pub redriven: bool,
    /// Null for a null key, and for one that is not text and so is in `key_base64`.
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_base64: Option<String>,
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_base64: Option<String>,
    /// The key or the value is longer than the 2 KiB that are here.
    pub truncated: bool,
    pub key_bytes: usize,
    pub value_bytes: usize,
    /// The headers of the original record.
    #[serde(skip)]
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

/// The messages that have been redriven. It maps the hash of a message id to the failure time of
/// the newest letter that was copied.
#[derive(Default)]
pub(crate) struct RedrivenMessages(HashMap<u128, Timestamp>);

impl Admin {
    /// Up to `limit` letters that match, the newest first, from `after` on. It needs only Kafka.
    pub async fn dead_letters(
        &self,
        filter: &LetterFilter,
        after: Option<LetterCursor>,
        limit: usize,
        report: OnProgress<'_>,
    ) -> Result<LetterPage, Error> {
        let (redriven, extent) = tokio::join!(self.redriven(report), self.letter_extent());
        let (extent, redriven) = match (extent?, redriven) {
            // A user who may not read the redrive topic can still list letters. None is then shown
            // as redriven.
            (extent, Err(Error::Kafka(KafkaError::Denied { .. }))) => {
                (extent, RedrivenMessages::default())
            }
            (extent, redriven) => (extent, redriven?),
        };
        let matches = filter.matcher();
        let mut page = LetterPage { total: 0, redriven: 0, letters: Vec::new(), next: None };
        let (mut newest, mut more) = (BTreeMap::new(), false);
        let visit =
            |cursor: LetterCursor, letter: &DeadLetterHeaders<'_>, record: &FetchedRecord| {
                if !matches(letter) {
                    return;
                }
                let is_redriven = redriven.has(letter);
                page.total += 1;
                page.redriven += u64::from(is_redriven);
                if after.is_none_or(|after| cursor < after) {
                    newest.insert(cursor, DeadLetter::new(letter, record, is_redriven));
                    if newest.len() > limit {
                        more = newest.pop_first().is_some();
                    }
                }
            };
        self.scan_letters(&extent, Task::ReadingLetters, report, visit).await?;
        page.next = newest.keys().next().copied().filter(|_| more);
        page.letters = newest.into_values().rev().collect();
        Ok(page)
    }

    pub(crate) async fn letter_extent(&self) -> Result<OffsetRanges, Error> {
        Ok(self.cluster.extent(&self.queue.dead_letter).await?)
    }

    /// Reads which messages were redriven from the redrive topic itself, so Redis is not needed.
    pub(crate) async fn redriven(&self, report: OnProgress<'_>) -> Result<RedrivenMessages, Error> {
        let extent = self.cluster.extent(&self.queue.redrive_topic).await?;
        let mut copies = HashMap::new();
        let visit = |_, letter: &DeadLetterHeaders<'_>, _: &FetchedRecord| {
            let newest = copies.entry(id_hash(letter)).or_insert(letter.failed_at);
            *newest = letter.failed_at.max(*newest);
        };
        self.scan_letters(&extent, Task::ReadingRedrives, report, visit).await?;
        Ok(RedrivenMessages(copies))
    }

    /// Visits this queue's letters. Other queues, and anyone else, may write to the same topic.
    pub(crate) async fn scan_letters(
        &self,
        extent: &OffsetRanges,
        task: Task,
        report: OnProgress<'_>,
        mut visit: impl FnMut(LetterCursor, &DeadLetterHeaders<'_>, &FetchedRecord),
    ) -> Result<(), Error> {
        let mut scan = Scan::new(&self.kafka, &self.queue.ingest_group, extent)?;
        let (total, mut writer) = (scan.left(), RecordWriter::default());
        let mut open = |partition: &Partition, record: &FetchedRecord| {
            let letter = DeadLetterHeaders::read(writer.headers(record.headers()));
            if let Some(letter) = letter.filter(|letter| letter.queue == self.queue.name) {
                let (partition, offset) = (partition.number, record.offset());
                let failed_at_millis = letter.failed_at.as_millisecond();
                visit(LetterCursor { failed_at_millis, partition, offset }, &letter, record);
            }
        };
        while scan.read(RECORDS_PER_READ, &mut open).await? {
            report(TaskProgress { task, done: total - scan.left(), total });
        }
        Ok(())
    }
}

impl RedrivenMessages {
    /// Whether this letter was copied, or a later one of the same message.
    pub fn has(&self, letter: &DeadLetterHeaders<'_>) -> bool {
        self.0.get(&id_hash(letter)).is_some_and(|newest| *newest >= letter.failed_at)
    }
}

pub(crate) fn id_hash(letter: &DeadLetterHeaders<'_>) -> u128 {
    xxh3_128(letter.id.as_bytes())
}

impl LetterFilter {
    pub(crate) fn matcher(&self) -> impl Fn(&DeadLetterHeaders<'_>) -> bool {
        let error = self.error.as_deref().map(str::to_lowercase);
        move |letter| {
            self.since.is_none_or(|since| letter.failed_at >= since)
                && self.until.is_none_or(|until| letter.failed_at < until)
                && self.reason.is_none_or(|reason| reason.name() == letter.reason)
                && (self.ids.is_empty() || self.ids.iter().any(|id| id.trim() == letter.id))
                && error.as_ref().is_none_or(|part| letter.error.to_lowercase().contains(part))
        }
    }
}

impl DeadLetter {
    fn new(letter: &DeadLetterHeaders<'_>, record: &FetchedRecord, redriven: bool) -> Self {
        let ((key, key_base64), (value, value_base64)) =
            (excerpt(record.key()), excerpt(record.value()));
        let is_long = |bytes: Option<&[u8]>| bytes.is_some_and(|bytes| bytes.len() > EXCERPT_BYTES);
        Self {
            id: letter.id.to_owned(),
            topic: letter.topic.to_owned(),
            partition: letter.partition,
            offset: letter.offset,
            timestamp: letter.timestamp,
            priority: letter.priority.to_owned(),
            failed_at: letter.failed_at,
            attempts: letter.attempts,
            reason: letter.reason.to_owned(),
            error: letter.error.to_owned(),
            redriven,
            key,
            key_base64,
            value,
            value_base64,
            key_bytes: record.key().map_or(0, <[u8]>::len),
            value_bytes: record.value().map_or(0, <[u8]>::len),
            headers: letter
                .own
                .map(|(name, value)| (name.to_vec(), value.map(Vec::from)))
                .collect(),
            truncated: is_long(record.key()) || is_long(record.value()),
        }
    }
}

/// The start of some bytes, as text or else in base64.
fn excerpt(bytes: Option<&[u8]>) -> (Option<String>, Option<String>) {
    let Some(bytes) = bytes else { return (None, None) };
    match str::from_utf8(bytes) {
        Ok(text) => (Some(text[..text.floor_char_boundary(EXCERPT_BYTES)].to_owned()), None),
        Err(_) => (None, Some(BASE64_STANDARD.encode(&bytes[..bytes.len().min(EXCERPT_BYTES)]))),
    }
}

impl fmt::Display for LetterCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}_{}", self.failed_at_millis, self.partition, self.offset)
    }
}

impl FromStr for LetterCursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (failed_at, rest) = text.trim().split_once('_')?;
            let (partition, offset) = rest.split_once('_')?;
            Some(Self {
                failed_at_millis: failed_at.parse().ok()?,
                partition: partition.parse().ok()?,
                offset: offset.parse().ok()?,
            })
        };
        parse().ok_or("use the place that the page before gave as its next")
    }
}

impl From<LetterCursor> for String {
    fn from(cursor: LetterCursor) -> Self {
        cursor.to_string()
    }
}

impl TryFrom<String> for LetterCursor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
