//! A commit's metadata: `offramp:`, then in base64 a version byte, the queue's standing, and the
//! mark's other fields if one of them is set. A reader ignores whatever follows the fields it knows.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use offramp_core::{Mark, Offset, Offsets, Standing, Timestamp, TopicId};

use crate::Error;
use crate::stored::{VERSION, append, body, take};

/// A broker takes 4,096 characters by default; some refuse exactly that many.
pub const MARK_LIMIT: usize = 4000;
const PREFIX: &str = "offramp:";
const WHAT: &str = "commit's metadata";

/// Queue, generation, topic id, labelling, how far the commit is ahead, version and, for each
/// cursor, the steps from one edge of its ranges to the next. The last range has no end.
type Packed = (String, u32, TopicId, [u8; 8], Offset, u64, Vec<Vec<u64>>);
/// Whether offsets are awaited, and when the partition was last unpaused.
type Rest = (bool, Timestamp);

pub fn encode_mark(mark: &Mark) -> String {
    let Mark { queue, standing, awaits_offsets, unpaused_at } = mark;
    let steps = |left: &Offsets| {
        let edges = left.ranges().iter().flat_map(|range| [range.start, range.end]);
        let step =
            |last: &mut Offset, edge: Offset| Some(edge.abs_diff(std::mem::replace(last, edge)));
        edges.filter(|&edge| edge != Offset::MAX).scan(0, step).collect()
    };
    let Standing { generation, topic_id, labelling, left, ahead, version } = standing;
    let left = left.iter().map(steps).collect();
    let packed: Packed =
        (queue.to_owned(), *generation, *topic_id, labelling.to_le_bytes(), *ahead, *version, left);
    let (mut bytes, rest) = (append(vec![VERSION], &packed), (*awaits_offsets, *unpaused_at));
    if rest != Rest::default() {
        bytes = append(bytes, &rest);
    }
    format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

/// `None` for metadata that something else wrote.
pub fn decode_mark(metadata: &[u8]) -> Result<Option<Mark>, Error> {
    const DAMAGED: Error = Error::Damaged { what: WHAT };
    let Some(text) = metadata.strip_prefix(PREFIX.as_bytes()) else { return Ok(None) };
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| DAMAGED)?;
    let mut bytes = body(&bytes, WHAT)?;
    let (queue, generation, topic_id, labelling, ahead, version, left): Packed =
        take(&mut bytes, WHAT)?;
    let (awaits_offsets, unpaused_at): Rest =
        if bytes.is_empty() { Rest::default() } else { take(&mut bytes, WHAT)? };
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
    let left: Option<Vec<Offsets>> = left.into_iter().map(offsets).collect();
    let left = left.filter(|left| !left.is_empty()).ok_or(DAMAGED)?;
    let standing = Standing {
        generation,
        topic_id,
        labelling: u64::from_le_bytes(labelling),
        left,
        ahead,
        version,
    };
    Ok(Some(Mark { queue, standing, awaits_offsets, unpaused_at }))
}

/// Forgets finished work from some offset upwards, until a mark of the standing fits in `limit`
/// characters, whatever its other fields are.
pub fn fit_mark(queue: &str, standing: &mut Standing, limit: usize) {
    let length = |standing: &Standing| {
        let mark = Mark::new(queue, standing.clone());
        encode_mark(&Mark { unpaused_at: Timestamp(u64::MAX), ..mark }).len()
    };
    loop {
        let most = standing.left.iter().map(|left| left.ranges().len()).max().unwrap_or(0);
        if most <= 1 || length(standing) <= limit {
            return;
        }
        standing.left.iter_mut().for_each(|left| left.join_highest(most - most.div_ceil(8)));
    }
}
