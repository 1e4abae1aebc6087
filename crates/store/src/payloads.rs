//! Reads message payloads. The records of a batch are stored together in one Redis string, so
//! workers and the committer read the ones that they have claimed by byte range.

use std::ops::Range;

use bytes::Bytes;
use offramp_core::PayloadId;
use redis::Value;

use crate::{Error, Store};

/// Some of a batch's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PayloadRange {
    pub payload: PayloadId,
    /// Never empty. It may end past the batch's end.
    pub range: Range<u32>,
}

impl PayloadRange {
    /// The range of a whole batch, whatever its size.
    pub const WHOLE: Range<u32> = 0..u32::MAX;
}

impl Store {
    /// Reads the ranges in one round trip. A range of a missing batch comes back empty.
    pub async fn read(&self, ranges: &[PayloadRange]) -> Result<Vec<Bytes>, Error> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let mut commands = redis::Pipeline::with_capacity(ranges.len());
        for same in ranges.chunk_by(|a, b| a.payload == b.payload) {
            let key = self.keys().payload(same[0].payload);
            for PayloadRange { range, .. } in same {
                commands.cmd("GETRANGE").arg(&key).arg(range.start).arg(range.end - 1);
            }
        }
        let replies: Vec<Value> =
            self.0.connection.query_bulk(&commands, estimate_reply_bytes(ranges)).await?;
        let bytes = |reply| match reply {
            Value::BulkString(bytes) => Ok(Bytes::from(bytes)),
            _ => Err(Error::damaged("batch")),
        };
        replies.into_iter().map(bytes).collect()
    }
}

/// Estimates the size of the replies, which decides how long to wait for them.
fn estimate_reply_bytes(ranges: &[PayloadRange]) -> u64 {
    const BATCH_BYTES: u64 = 256 << 10;
    // A batch is closed by the record that fills it, so it can exceed the usual size by one record
    // of the largest size.
    const RECORD_BYTES: u64 = 64 << 20;
    let is_whole = |part: &PayloadRange| part.range == PayloadRange::WHOLE;
    let usual = |part| if is_whole(part) { BATCH_BYTES } else { part.range.len() as u64 };
    ranges.iter().map(usual).sum::<u64>()
        + if ranges.iter().any(is_whole) { RECORD_BYTES } else { 0 }
}

#[cfg(test)]
mod tests {
    use offramp_core::BatchId;

    use super::*;

    #[test]
    fn a_whole_batch_does_not_count_as_four_gigabytes() {
        let part =
            |range| PayloadRange { payload: PayloadId { batch: BatchId(1), revision: 0 }, range };
        assert_eq!(estimate_reply_bytes(&[part(10..30)]), 20);
        assert_eq!(estimate_reply_bytes(&vec![part(PayloadRange::WHOLE); 4]), 65 << 20);
    }
}
