//! `http` with `batch`: one POST for several messages.

use std::time::Duration;

use foldhash::HashMap;
use offramp_core::Outcome;
use reqwest::{Method, Request, Response};
use serde_json::value::RawValue;

use super::{Http, describe, judge, rejects, unanswered, wait_asked};
use crate::engine::Handler;
use crate::handlers::json::{self, Reply};
use crate::handlers::tail::Tail;
use crate::message::Message;

/// Enough for the largest batch, with an error for each message.
const REPLIES_LIMIT: usize = 16 << 20;

#[derive(Clone)]
pub(in crate::handlers) struct Batches {
    pub http: Http,
    pub size: usize,
}

impl Batches {
    fn request(&self, messages: &[Message]) -> Request {
        let mut body = vec![b'['];
        for (n, message) in messages.iter().enumerate() {
            body.extend((n > 0).then_some(b','));
            json::write_message(message, &mut body);
        }
        body.push(b']');
        let mut request = Request::new(Method::POST, self.http.url.clone());
        request.headers_mut().clone_from(&self.http.headers);
        *request.body_mut() = Some(body.into());
        request
    }

    /// The outcomes by id, or as an error the one outcome of all messages.
    async fn post(&self, messages: &[Message]) -> Result<Replies, Outcome> {
        let response =
            self.http.client.execute(self.request(messages)).await.map_err(unanswered)?;
        if !response.status().is_success() || rejects(&response) {
            return Err(judge(response).await);
        }
        let after = wait_asked(&response);
        let retry = |error| Outcome::Retry { after, error };
        let body = read_body(response).await.map_err(retry)?;
        match json::trim(&body) {
            [] => Err(Outcome::Done),
            body => Replies::parse(body, after).map_err(retry),
        }
    }
}

impl Handler for Batches {
    fn batch(&self) -> usize {
        self.size
    }

    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        match self.post(messages).await {
            Ok(replies) => outcomes.extend(messages.iter().map(|m| replies.outcome(&m.id()))),
            Err(of_all) => outcomes.resize(messages.len(), of_all),
        }
    }
}

struct Replies {
    by_id: HashMap<String, Outcome>,
    after: Option<Duration>,
}

impl Replies {
    fn parse(body: &[u8], after: Option<Duration>) -> Result<Self, String> {
        let text = String::from_utf8_lossy(body);
        let items: Vec<&RawValue> = serde_json::from_str(&text).map_err(|_| {
            let mut tail = Tail::default();
            tail.push(body);
            tail.explain("the response must be empty or a JSON array of replies")
        })?;
        let mut by_id = HashMap::default();
        for mut reply in items.iter().filter_map(|item| Reply::parse(item.get().as_bytes())) {
            let known = by_id.entry(std::mem::take(&mut reply.id)).or_insert(Outcome::Done);
            // Of two replies to one message, a failure is the safe one to believe.
            if *known == Outcome::Done {
                *known = reply.outcome(after);
            }
        }
        Ok(Self { by_id, after })
    }

    fn outcome(&self, id: &str) -> Outcome {
        self.by_id.get(id).cloned().unwrap_or_else(|| Outcome::Retry {
            after: self.after,
            error: "the response has no reply with this message's id and an outcome".to_owned(),
        })
    }
}

/// All of it or nothing: a body that was cut short must not pass for an empty one.
async fn read_body(mut response: Response) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(describe)? {
        if body.len() + chunk.len() > REPLIES_LIMIT {
            return Err(format!("the response is larger than {} MiB", REPLIES_LIMIT >> 20));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
