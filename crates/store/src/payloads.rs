//! Reading payloads, by byte range.

use std::ops::Range;

use bytes::Bytes;
use offramp_core::PayloadId;
use redis::Value;

use crate::{Error, Store};

/// Some of a batch's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub payload: PayloadId,
    /// Never empty. It may end past the batch's end.
    pub range: Range<u32>,
}

impl Store {
    /// Reads the spans in one round trip. That of a batch that is not there comes back empty.
    pub async fn read(&self, spans: &[Span]) -> Result<Vec<Bytes>, Error> {
        if spans.is_empty() {
            return Ok(Vec::new());
        }
        let mut commands = redis::Pipeline::with_capacity(spans.len());
        for same in spans.chunk_by(|a, b| a.payload == b.payload) {
            let key = self.keys().payload(same[0].payload);
            for Span { range, .. } in same {
                commands.cmd("GETRANGE").arg(&key).arg(range.start).arg(range.end - 1);
            }
        }
        let size = spans.iter().map(|span| span.range.len() as u64).sum();
        let replies: Vec<Value> = self.0.connection.query_bulk(&commands, size).await?;
        let bytes = |reply| match reply {
            Value::BulkString(bytes) => Ok(Bytes::from(bytes)),
            _ => Err(Error::damaged("batch")),
        };
        replies.into_iter().map(bytes).collect()
    }
}
