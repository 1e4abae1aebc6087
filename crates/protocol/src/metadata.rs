//! The text that the committer puts in the metadata of a Kafka commit.
//!
//! It is `offramp:` followed by base64 of a version byte, the queue's name and unfinished offsets,
//! and the optional fields if one of them is set. A reader ignores whatever follows the fields that
//! it knows.
//!
//! A cursor is how far a partition has been read, for one priority or for all.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use offramp_core::{CommitMetadata, Offset, Offsets, Timestamp, TopicId, UnfinishedOffsets};

use crate::Error;
use crate::stored::{Format, append};

/// A broker takes 4,096 characters by default; some refuse exactly that many.
pub const METADATA_LIMIT: usize = 4000;
const PREFIX: &str = "offramp:";
const FORMAT: Format = Format { what: "commit's metadata", version: 1 };

/// The queue, generation, topic id, hash of the cursor rules, `committed_ahead`, version and each
/// cursor's ranges. Ranges are stored as the distances from one edge to the next, and the last one
/// has no end.
type RequiredFields = (String, u32, [u8; 16], [u8; 8], Offset, u64, Vec<Vec<u64>>);
/// `awaits_offsets` and `unpaused_at`.
type OptionalFields = (bool, u64);

pub fn encode_metadata(metadata: &CommitMetadata) -> String {
    let CommitMetadata { queue, unfinished, awaits_offsets, unpaused_at } = metadata;
    let steps = |offsets: &Offsets| {
        let edges = offsets.ranges().iter().flat_map(|range| [range.start, range.end]);
        let step =
            |last: &mut Offset, edge: Offset| Some(edge.abs_diff(std::mem::replace(last, edge)));
        edges.filter(|&edge| edge != Offset::MAX).scan(0, step).collect()
    };
    let UnfinishedOffsets { generation, topic_id, rules_hash, by_cursor, committed_ahead, version } =
        unfinished;
    let by_cursor = by_cursor.iter().map(steps).collect();
    let packed: RequiredFields = (
        queue.to_owned(),
        *generation,
        topic_id.0,
        rules_hash.to_le_bytes(),
        *committed_ahead,
        *version,
        by_cursor,
    );
    let (mut bytes, optional) = (FORMAT.encode_postcard(&packed), (*awaits_offsets, unpaused_at.0));
    if optional != OptionalFields::default() {
        bytes = append(bytes, &optional);
    }
    format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

/// `None` for metadata that something else wrote.
pub fn decode_metadata(metadata: &[u8]) -> Result<Option<CommitMetadata>, Error> {
    const DAMAGED: Error = FORMAT.damaged();
    let Some(text) = metadata.strip_prefix(PREFIX.as_bytes()) else { return Ok(None) };
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| DAMAGED)?;
    let mut bytes = FORMAT.body(&bytes)?;
    let required: RequiredFields = FORMAT.take(&mut bytes)?;
    let (queue, generation, topic_id, rules_hash, committed_ahead, version, by_cursor) = required;
    let (awaits_offsets, unpaused_at): OptionalFields =
        if bytes.is_empty() { OptionalFields::default() } else { FORMAT.take(&mut bytes)? };
    let offsets = |steps: Vec<u64>| {
        let mut edges = vec![0_i64];
        for step in steps {
            edges
                .push(edges.last()?.checked_add_unsigned(step).filter(|&edge| edge < Offset::MAX)?);
        }
        edges.push(Offset::MAX);
        let (ranges, []) = edges[1..].as_chunks() else { return None };
        Some(ranges.iter().map(|&[start, end]| start..end).collect())
    };
    let by_cursor: Option<Vec<Offsets>> = by_cursor.into_iter().map(offsets).collect();
    let by_cursor = by_cursor.filter(|by_cursor| !by_cursor.is_empty()).ok_or(DAMAGED)?;
    let unfinished = UnfinishedOffsets {
        generation,
        topic_id: TopicId(topic_id),
        rules_hash: u64::from_le_bytes(rules_hash),
        by_cursor,
        committed_ahead,
        version,
    };
    Ok(Some(CommitMetadata {
        queue,
        unfinished,
        awaits_offsets,
        unpaused_at: Timestamp(unpaused_at),
    }))
}

/// Forgets finished work from some offset upwards, until commit metadata with these unfinished
/// offsets fits in `limit` characters, whatever its optional fields hold.
pub fn fit_metadata(queue: &str, unfinished: &mut UnfinishedOffsets, limit: usize) {
    let length = |unfinished: &UnfinishedOffsets| {
        let metadata = CommitMetadata::new(queue, unfinished.clone());
        encode_metadata(&CommitMetadata { unpaused_at: Timestamp(u64::MAX), ..metadata }).len()
    };
    loop {
        let most =
            unfinished.by_cursor.iter().map(|offsets| offsets.ranges().len()).max().unwrap_or(0);
        if most <= 1 || length(unfinished) <= limit {
            return;
        }
        unfinished
            .by_cursor
            .iter_mut()
            .for_each(|offsets| offsets.join_highest(most - most.div_ceil(8)));
    }
}
