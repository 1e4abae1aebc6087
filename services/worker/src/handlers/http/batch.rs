//! A batch's request: its body, and how large it may be.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use reqwest::Response;

use super::client::describe;
use crate::handlers::json;
use crate::message::Message;

/// Enough for the largest batch, with an error for each message.
const REPLIES_LIMIT: usize = 16 << 20;
/// About what a message's JSON takes beside its record.
const FIELD_BYTES: usize = 200;
/// The limit doubles this often, since the server's may have been raised.
const GROWTH: Duration = Duration::from_secs(30);

/// How large a batch the server is thought to take, and when it last refused one.
#[derive(Default)]
pub(super) struct SizeLimit(Mutex<Option<(usize, Instant)>>);

impl SizeLimit {
    /// How many of the messages fit in a request, unless all do. One always does.
    pub fn fitting(&self, messages: &[Message]) -> Option<usize> {
        if messages.len() == 1 {
            return None;
        }
        let (limit, mut total) = (self.current(), 0);
        let too_many = messages.iter().position(|message| {
            total += size(message);
            total > limit
        });
        too_many.map(|count| count.max(1))
    }

    /// Notes that the server has refused this batch as too large.
    pub fn lower_below(&self, messages: &[Message]) {
        let limit = self.current().min(messages.iter().map(size).sum::<usize>() / 2);
        *self.lock() = Some((limit, Instant::now()));
    }

    fn current(&self) -> usize {
        self.lock().map_or(usize::MAX, |(limit, since)| {
            let doublings = since.elapsed().as_secs() / GROWTH.as_secs();
            limit.saturating_mul(2_usize.saturating_pow(doublings as u32))
        })
    }

    fn lock(&self) -> MutexGuard<'_, Option<(usize, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn size(message: &Message) -> usize {
    message.fetched.claim.run.entries[message.position].bytes as usize + FIELD_BYTES
}

pub(super) fn body(messages: &[Message]) -> Bytes {
    let mut body = vec![b'['];
    for (n, message) in messages.iter().enumerate() {
        body.extend((n > 0).then_some(b','));
        json::write_message(message, &mut body);
    }
    body.push(b']');
    body.into()
}

/// All of it or nothing: a body that was cut short must not pass for an empty one.
pub(super) async fn read_body(mut response: Response) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(describe)? {
        if body.len() + chunk.len() > REPLIES_LIMIT {
            return Err(format!("the response is larger than {} MiB", REPLIES_LIMIT >> 20));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
