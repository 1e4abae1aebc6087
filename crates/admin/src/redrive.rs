//! Copying dead letters to the queue's redrive topic.

use std::collections::{BTreeSet, HashMap, VecDeque};

use offramp_core::{Offset, Partition};
use offramp_kafka::{Confirmation, Error as KafkaError, Extent, Fetched, Outgoing, Producer, Scan};
use offramp_protocol::RecordWriter;
use offramp_protocol::letter::Envelope;
use offramp_store::Presence;
use serde::Serialize;

use crate::dead::id_hash;
use crate::{Admin, Error, LetterCursor, LetterFilter, OnStride, Stride};

/// How many letters are read at once, and how many copies may await the broker's word.
const STRIDE_RECORDS: usize = 256;
const IN_FLIGHT: usize = 8192;

/// What a redrive came to, in letters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Redrive {
    pub matched: u64,
    /// Copied, or in a dry run to be copied.
    pub redriven: u64,
    /// Redriven before, or further letters of a message that is copied once.
    pub skipped: u64,
    pub dry_run: bool,
}

/// The partition and offset of each letter to copy.
type Chosen = BTreeSet<(i32, Offset)>;

impl Admin {
    /// Has the messages of the matching letters run again. Safe to interrupt and to repeat.
    pub async fn redrive(
        &self,
        filter: &LetterFilter,
        dry_run: bool,
        report: OnStride<'_>,
    ) -> Result<Redrive, Error> {
        // Two at once would each miss the other's copies.
        let mut turn = None;
        if !dry_run {
            let name = format!("process {}", std::process::id());
            let turn = turn.insert(Presence::contend(&self.store, &self.queue, "redrive", name));
            while tokio::time::timeout(self.store.heartbeat(), turn.lead()).await.is_err() {
                self.redis(self.store.vitals().await)?;
                report(Stride { doing: "waiting for another redrive", done: 0, total: 0 });
            }
        }
        let redrive = async {
            let extent = self.letter_extent().await?;
            let (matched, chosen) = self.choose(filter, &extent, report).await?;
            let redriven = chosen.len() as u64;
            if let Some(turn) = turn.as_ref().filter(|_| redriven > 0) {
                self.copy(&chosen, extent, turn, report).await?;
            }
            Ok(Redrive { matched, redriven, skipped: matched.saturating_sub(redriven), dry_run })
        };
        let result = redrive.await;
        if let Some(turn) = turn {
            turn.leave().await;
        }
        result
    }

    /// How many letters match, and the newest letter of each message that is to run again.
    async fn choose(
        &self,
        filter: &LetterFilter,
        extent: &Extent,
        report: OnStride<'_>,
    ) -> Result<(u64, Chosen), Error> {
        let (redriven, matches) = (self.redriven(report).await?, filter.matcher());
        let (mut matched, mut messages) = (0, HashMap::new());
        let visit = |cursor: LetterCursor, letter: &Envelope<'_>, _: &Fetched| {
            let is_match = matches(letter);
            matched += u64::from(is_match);
            if !redriven.has(letter) {
                let (newest, wanted) = messages.entry(id_hash(letter)).or_insert((cursor, false));
                (*newest, *wanted) = (cursor.max(*newest), *wanted || is_match);
            }
        };
        self.scan_letters(extent, "reading dead letters", report, visit).await?;
        let wanted = messages.into_values().filter(|(_, wanted)| *wanted);
        Ok((matched, wanted.map(|(letter, _)| (letter.partition, letter.offset)).collect()))
    }

    async fn copy(
        &self,
        chosen: &Chosen,
        mut extent: Extent,
        turn: &Presence,
        report: OnStride<'_>,
    ) -> Result<(), Error> {
        for (Partition { number, .. }, range) in &mut extent {
            let mut ours = chosen.range((*number, 0)..(*number, Offset::MAX)).map(|place| place.1);
            let first = ours.next();
            *range = first.map_or(0..0, |first| first..ours.next_back().unwrap_or(first) + 1);
        }
        let topic = &self.queue.redrive_topic;
        self.cluster.ensure_archive(topic).await?;
        let producer = Producer::new(&self.kafka)?;
        let mut scan = Scan::new(&self.kafka, &self.queue.ingest_group, &extent)?;
        let (mut sent, mut done) = (VecDeque::<Confirmation>::new(), 0);
        let (total, mut more) = (chosen.len() as u64, true);
        while more {
            let mut letters = Vec::new();
            let keep = |partition: &Partition, record: &Fetched| {
                if chosen.contains(&(partition.number, record.offset())) {
                    letters.push(Owned::from(record));
                }
            };
            more = scan.read(STRIDE_RECORDS, keep).await?;
            if !turn.leads() {
                let why = "the redrive lost its lease in Redis; run it again to copy the rest";
                return Err(Error::Refused(why.to_owned()));
            }
            for letter in letters {
                sent.push_back(letter.send(&producer, topic).await?);
            }
            let confirmed = sent.len().saturating_sub(if more { IN_FLIGHT } else { 0 });
            for confirmation in sent.drain(..confirmed) {
                confirmation.await?;
                done += 1;
            }
            report(Stride { doing: "redriving", done, total });
        }
        Ok(())
    }
}

/// A letter that outlives its reader's buffer.
struct Owned {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: RecordWriter,
}

impl From<&Fetched> for Owned {
    fn from(record: &Fetched) -> Self {
        let mut headers = RecordWriter::default();
        headers.headers(record.headers());
        Self { key: record.key().map(Vec::from), value: record.value().map(Vec::from), headers }
    }
}

impl Owned {
    async fn send(&self, producer: &Producer, topic: &str) -> Result<Confirmation, KafkaError> {
        let headers: Vec<_> = self.headers.packed().collect();
        let (key, value) = (self.key.as_deref(), self.value.as_deref());
        producer.enqueue(Outgoing { topic, partition: None, key, value, headers: &headers }).await
    }
}
