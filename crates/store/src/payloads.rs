//! Reading payloads, by byte range.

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
    /// Reads the spans in one round trip. That of a batch that is not there comes back empty.
    pub async fn read(&self, spans: &[PayloadRange]) -> Result<Vec<Bytes>, Error> {
        if spans.is_empty() {
            return Ok(Vec::new());
        }
        let mut commands = redis::Pipeline::with_capacity(spans.len());
        for same in spans.chunk_by(|a, b| a.payload == b.payload) {
            let key = self.keys().payload(same[0].payload);
            for PayloadRange { range, .. } in same {
                commands.cmd("GETRANGE").arg(&key).arg(range.start).arg(range.end - 1);
            }
        }
        let replies: Vec<Value> =
            self.0.connection.query_bulk(&commands, most_bytes(spans)).await?;
        let bytes = |reply| match reply {
            Value::BulkString(bytes) => Ok(Bytes::from(bytes)),
            _ => Err(Error::damaged("batch")),
        };
        replies.into_iter().map(bytes).collect()
    }
}

/// How much may come back, which decides how long a silent Redis is waited for.
fn most_bytes(spans: &[PayloadRange]) -> u64 {
    const BATCH_BYTES: u64 = 256 << 10;
    // A batch is closed by the record that fills it, which may be of any size.
    const RECORD_BYTES: u64 = 64 << 20;
    let is_whole = |span: &PayloadRange| span.range == PayloadRange::WHOLE;
    let usual = |span| if is_whole(span) { BATCH_BYTES } else { span.range.len() as u64 };
    spans.iter().map(usual).sum::<u64>() + if spans.iter().any(is_whole) { RECORD_BYTES } else { 0 }
}

#[cfg(test)]
mod tests {
    use offramp_core::BatchId;

    use super::*;

    #[test]
    fn a_whole_batch_does_not_count_as_four_gigabytes() {
        let span =
            |range| PayloadRange { payload: PayloadId { batch: BatchId(1), revision: 0 }, range };
        assert_eq!(most_bytes(&[span(10..30)]), 20);
        assert_eq!(most_bytes(&vec![span(PayloadRange::WHOLE); 4]), 65 << 20);
    }
}
