//! Finds the copies of expired records in the queue's parked topic.
//!
//! There may be millions, which are needed a few at a time. So the topic is read whole only once, to
//! learn where the copies of each span of offsets lie.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use offramp_config::{Kafka, Queue};
use offramp_core::{Offset, Partition, TopicId};
use offramp_kafka::{Cluster, CompactedTopic, Error, OffsetRanges};
use offramp_protocol::{ParkedCopy, Stored};

const SPAN_OFFSETS: Offset = 256;
/// About how many bytes of a partition's copies are returned at once.
const MAX_BYTES: usize = 32 << 20;

/// Copies by the offset of their record, and the offset below which none that is wanted is left out.
pub(crate) type Copies = (BTreeMap<Offset, ParkedCopy>, Offset);

pub(crate) struct CopyFinder {
    topic: CompactedTopic,
    /// The id of the topic that has been read, and how far.
    read: (Option<TopicId>, BTreeMap<Partition, Offset>),
    /// For each partition and span of its offsets, where its copies are and their size.
    spans: BTreeMap<Partition, BTreeMap<Offset, (OffsetRanges, usize)>>,
}

impl CopyFinder {
    pub fn new(cluster: &Cluster, queue: &Arc<Queue>) -> Self {
        let (read, spans) = Default::default();
        Self { topic: CompactedTopic::parked(cluster, queue), read, spans }
    }

    /// Learns of the copies that have been made since the last call.
    pub async fn refresh(&mut self, cluster: &Cluster, kafka: &Kafka) -> Result<(), Error> {
        let id = match cluster.topic(&self.topic.name).await {
            // A user with no permission at all on the topic has made no copies.
            Err(Error::UnknownTopic { .. } | Error::Denied { .. }) => None,
            catalog => catalog?.partitions.into_values().next(),
        };
        if id != self.read.0 {
            (self.read, self.spans) = ((id, BTreeMap::new()), BTreeMap::new());
        }
        let extent = if id.is_some() { self.topic.extent().await? } else { OffsetRanges::new() };
        for (holder, held) in extent {
            let from = self.read.1.get(&holder).map_or(held.start, |&read| read.max(held.start));
            let visit = |at: Offset, key: &[u8], value: Option<&[u8]>| {
                let Some((partition, offset)) = ParkedCopy::decode_key(key) else { return false };
                // A tombstone is of no use, since a message that is wanted is unfinished.
                if let Some(value) = value {
                    let (places, bytes) = self
                        .spans
                        .entry(partition)
                        .or_default()
                        .entry(offset / SPAN_OFFSETS)
                        .or_default();
                    widen(places, &holder, at..at + 1);
                    *bytes += value.len() + size_of::<ParkedCopy>();
                }
                true
            };
            match self.topic.read(kafka, &[(holder.clone(), from..held.end)].into(), visit).await {
                // The committer cannot have made copies in a topic that something else uses.
                Ok(()) | Err(Error::InOtherUse { .. }) => self.read.1.insert(holder, held.end),
                Err(error) => return Err(error),
            };
        }
        Ok(())
    }

    /// The first of a partition's copies below `log_start`. `next_wanted` gives the lowest wanted
    /// offset that is not below the one that it gets.
    pub async fn find(
        &self,
        kafka: &Kafka,
        (partition, topic_id): (&Partition, TopicId),
        log_start: Offset,
        next_wanted: impl Fn(Offset) -> Option<Offset>,
    ) -> Result<Copies, Error> {
        let (mut places, mut bytes, mut end) = (OffsetRanges::new(), 0, log_start);
        for (&span, (of_span, size)) in self.spans.get(partition).into_iter().flatten() {
            let start = span * SPAN_OFFSETS;
            if next_wanted(start).is_some_and(|at| at < log_start.min(start + SPAN_OFFSETS)) {
                if bytes >= MAX_BYTES {
                    end = start;
                    break;
                }
                of_span
                    .iter()
                    .for_each(|(holder, range)| widen(&mut places, holder, range.clone()));
                bytes += size;
            }
        }

        let (mut copies, mut unreadable) = (BTreeMap::new(), None);
        let visit = |_, key: &[u8], value: Option<&[u8]>| {
            let is_wanted =
                |(of, at): &(_, _)| of == partition && *at < end && next_wanted(*at) == Some(*at);
            if let Some(((_, offset), value)) =
                ParkedCopy::decode_key(key).filter(is_wanted).zip(value)
            {
                match ParkedCopy::decode(value) {
                    Ok(copy) if !copy.topic_id.contradicts(topic_id) => {
                        drop(copies.insert(offset, copy))
                    }
                    Err(error @ offramp_protocol::Error::Newer { .. }) => unreadable = Some(error),
                    _ => {}
                }
            }
            true
        };
        // Compaction may have moved the start of the topic since the places were noted.
        for (holder, held) in
            if places.is_empty() { OffsetRanges::new() } else { self.topic.extent().await? }
        {
            places.entry(holder).and_modify(|range| range.start = range.start.max(held.start));
        }
        self.topic.read(kafka, &places, visit).await?;
        if let Some(error) = unreadable {
            return Err(Error::Other {
                what: "reading them".to_owned(),
                reason: error.to_string(),
            });
        }
        // The offsets after the last copy may be markers that the next one accounts for.
        let after_last = copies.keys().next_back().filter(|_| end < log_start).map(|last| last + 1);
        Ok((copies, after_last.unwrap_or(end)))
    }
}

fn widen(places: &mut OffsetRanges, holder: &Partition, more: Range<Offset>) {
    let range = places.entry(holder.clone()).or_insert(more.clone());
    *range = range.start.min(more.start)..range.end.max(more.end);
}
