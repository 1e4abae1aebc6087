//! Single messages: where they are, what they hold, and acting on them.

use axum::Json;
use axum::extract::{Path, State};
use base64::prelude::{BASE64_STANDARD, Engine};
use offramp_admin::{Located, MessageAddress};
use offramp_core::{Action, TraceContext, Whereabouts};
use offramp_protocol::{Record, instant};
use offramp_runtime::{format_traceparent, parse_traceparent};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::info;

use crate::api::{Answer, Query, Shared};
use crate::failure::Failure;
use crate::queues::Queues;

/// How much of a key, header or value is sent, and how many headers.
const SHOWN_BYTES: usize = 16 * 1024;
const SHOWN_HEADERS: usize = 100;
const LONGEST_PAGE: usize = 200;

/// The queue, topic, partition and offset.
type Which = Path<(String, String, String, String)>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Page {
    #[serde(default)]
    skip: usize,
    limit: Option<usize>,
}

pub(crate) fn page_size(limit: Option<usize>) -> Result<usize, Failure> {
    match limit.unwrap_or(25) {
        limit @ 1..=LONGEST_PAGE => Ok(limit),
        _ => Err(Failure::bad_request(format!("limit must be between 1 and {LONGEST_PAGE}"))),
    }
}

pub(crate) async fn parked(
    State(queues): Shared,
    Path(queue): Path<String>,
    Query(page): Query<Page>,
) -> Answer {
    let admin = &queues.get(&queue)?.admin;
    let (total, page) = admin.parked(page.skip, page_size(page.limit)?).await?;
    let messages = page.iter().map(|(address, located)| message(&queues, address, located));
    Ok(Json(json!({ "total": total, "messages": Vec::from_iter(messages) })))
}

pub(crate) async fn show(State(queues): Shared, which: Which) -> Answer {
    let (queue, address) = address(which)?;
    let located = queues.get(&queue)?.admin.locate(&address).await?;
    Ok(Json(message(&queues, &address, &located)))
}

pub(crate) async fn retry(State(queues): Shared, which: Which) -> Answer {
    act(&queues, which, Action::Retry).await
}

pub(crate) async fn give_up(State(queues): Shared, which: Which) -> Answer {
    act(&queues, which, Action::DeadLetter).await
}

async fn act(queues: &Queues, which: Which, action: Action) -> Answer {
    let (queue, address) = address(which)?;
    let queue = queues.get(&queue)?;
    let is_done = queue.admin.act_on(&address, action).await?;
    queue.forget().await;
    let when = if is_done { "now" } else { "once a prioritizer runs" };
    let result = match action {
        Action::Retry => format!("{address} is tried again {when}"),
        Action::DeadLetter => format!("{address} goes to {} {when}", queue.admin.queue.dead_letter),
    };
    info!(queue = %queue.admin.queue.name, "on an operator's request, {result}");
    Ok(Json(json!({ "result": result })))
}

fn address(which: Which) -> Result<(String, MessageAddress), Failure> {
    let Path((queue, topic, partition, offset)) = which;
    Ok((queue, format!("{topic}/{partition}/{offset}").parse().map_err(Failure::bad_request)?))
}

fn message(queues: &Queues, address: &MessageAddress, located: &Located) -> Value {
    let staged = located.staged.as_ref();
    let state = match staged.map(|message| (message.whereabouts, &message.history.error)) {
        None => "absent",
        Some((Whereabouts::Out, _)) => "out",
        Some((Whereabouts::Behind { .. }, _)) => "behind",
        Some((Whereabouts::Due(_), error)) if error.is_empty() => "delayed",
        Some((Whereabouts::Due(_), _)) => "retrying",
        Some((Whereabouts::Held(_), _)) => "held",
        Some((Whereabouts::Dying(_), _)) => "dying",
        Some((Whereabouts::Paused, _)) => "paused",
    };
    let failure = staged.map(|message| &message.history).filter(|past| !past.error.is_empty());
    let record = located.payload.as_deref().and_then(|payload| Record::read(payload).ok());
    let trace = staged.and_then(|message| message.trace);
    json!({
        "address": address.to_string(),
        "state": state,
        "words": located.words,
        "priority": staged.map(|message| &message.priority),
        "attempts": staged.map(|message| message.history.attempts),
        "error": failure.map(|failure| &failure.error),
        "failed_at": failure.map(|failure| instant(failure.failed_at)),
        "record": record.map(|record| {
            contents(queues, record.key, record.value, record.headers.into_iter(), trace)
        }),
    })
}

/// A record as the API shows it. Without a `trace` of Offramp's own, the producer's is linked.
pub(crate) fn contents<'a>(
    queues: &Queues,
    key: Option<&[u8]>,
    value: Option<&[u8]>,
    headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    trace: Option<TraceContext>,
) -> Value {
    let headers = Vec::from_iter(headers);
    let trace = trace.or_else(|| {
        let (_, parent) = headers.iter().rfind(|(name, _)| *name == b"traceparent")?;
        parse_traceparent((*parent)?).filter(|(_, sampled)| *sampled).map(|(ids, _)| ids)
    });
    let trace_id = trace.map(|ids| format_traceparent(&ids, true)[3..35].to_owned());
    let link = queues.trace_url.as_ref().zip(trace_id.as_ref());
    let headers = headers
        .iter()
        .take(SHOWN_HEADERS)
        .map(|(name, value)| json!({ "name": Excerpt::of(name), "value": value.map(Excerpt::of) }));
    json!({
        "key": key.map(Excerpt::of),
        "value": value.map(Excerpt::of),
        "headers": Vec::from_iter(headers),
        "trace_id": trace_id,
        "trace_url": link.map(|(url, id)| url.replace("{trace_id}", id)),
    })
}

/// The beginning of some bytes.
#[derive(Debug, PartialEq, Serialize)]
struct Excerpt {
    text: String,
    encoding: &'static str,
    bytes: usize,
    truncated: bool,
}

impl Excerpt {
    fn of(bytes: &[u8]) -> Self {
        let (text, encoding) = match str::from_utf8(bytes) {
            Ok(text) => (text[..text.floor_char_boundary(SHOWN_BYTES)].to_owned(), "utf-8"),
            Err(_) => (BASE64_STANDARD.encode(&bytes[..bytes.len().min(SHOWN_BYTES)]), "base64"),
        };
        Self { text, encoding, bytes: bytes.len(), truncated: bytes.len() > SHOWN_BYTES }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excerpt_never_splits_a_character_and_never_guesses_at_binary() {
        let long = Excerpt::of("€".repeat(SHOWN_BYTES).as_bytes());
        assert_eq!((long.text, long.truncated), ("€".repeat(SHOWN_BYTES / 3), true));
        let binary = Excerpt::of(b"\xff\0");
        assert_eq!((&*binary.text, binary.encoding, binary.bytes), ("/wA=", "base64", 2));
    }
}
