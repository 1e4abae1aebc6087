//! A commit's metadata: `offramp:`, then in base64 a version byte and the queue's standing.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use offramp_core::{Mark, Offset, Offsets, Standing, TopicId};

use crate::Error;
use crate::stored::{VERSION, append, body, take};

/// A broker takes 4,096 characters by default; some refuse exactly that many.
pub const MARK_LIMIT: usize = 4000;
const PREFIX: &str = "offramp:";
const WHAT: &str = "commit's metadata";

/// Queue, generation, topic id, labelling, how far the commit is ahead, version and, for each
/// cursor, the steps from one edge of its ranges to the next. The last range has no end.
type Packed = (String, u32, TopicId, [u8; 8], Offset, u64, Vec<Vec<u64>>);

pub fn encode_mark(queue: &str, standing: &Standing) -> String {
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
    format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(append(vec![VERSION], &packed)))
}

/// `None` for metadata that something else wrote.
pub fn decode_mark(metadata: &[u8]) -> Result<Option<Mark>, Error> {
    const DAMAGED: Error = Error::Damaged { what: WHAT };
    let Some(text) = metadata.strip_prefix(PREFIX.as_bytes()) else { return Ok(None) };
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| DAMAGED)?;
    let (queue, generation, topic_id, labelling, ahead, version, left): Packed =
        take(&mut body(&bytes, WHAT)?, WHAT)?;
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
    Ok(Some(Mark { queue, standing }))
}

/// Forgets the shortest stretches of finished work until the mark fits in `limit` characters.
pub fn fit_mark(queue: &str, standing: &mut Standing, limit: usize) {
    loop {
        let most = standing.left.iter().map(|left| left.ranges().len()).max().unwrap_or(0);
        if most <= 1 || encode_mark(queue, standing).len() <= limit {
            return;
        }
        standing.left.iter_mut().for_each(|left| left.coarsen(most - most.div_ceil(8)));
    }
}
