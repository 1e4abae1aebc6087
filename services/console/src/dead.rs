//! Dead letters: listing and redriving them.

use axum::Json;
use axum::extract::{Path, State};
use jiff::Timestamp;
use offramp_admin::{DeadLetter, LetterCursor, LetterFilter, count};
use offramp_core::Reason;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Answer, Shared};
use crate::failure::Failure;
use crate::input::{Body, Query, page_size};
use crate::queues::Queues;
use crate::record::{Excerpt, contents};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Search {
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    reason: Option<Reason>,
    error: Option<String>,
    id: Option<String>,
    after: Option<LetterCursor>,
    limit: Option<usize>,
}

/// Strict, since a misspelt filter that was ignored would redrive too much.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Order {
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    reason: Option<Reason>,
    error: Option<String>,
    ids: Vec<String>,
    all: bool,
    include_superseded: bool,
    dry_run: bool,
}

pub(crate) async fn list(
    State(queues): Shared,
    Path(queue): Path<String>,
    Query(search): Query<Search>,
) -> Answer {
    let Search { since, until, reason, error, id, after, limit } = search;
    let filter = LetterFilter { since, until, reason, error, ids: Vec::from_iter(id) };
    let (queue, limit) = (queues.get(&queue)?, page_size(limit)?);
    let _turn = queue.heavy_read().await;
    let page = queue.admin.dead_letters(&filter, after, limit, &|_| {}).await?;
    Ok(Json(json!({
        "total": page.total,
        "redriven": page.redriven,
        "letters": Vec::from_iter(page.letters.iter().map(|of| letter(&queues, of))),
        "next": page.next,
    })))
}

pub(crate) async fn redrive(
    State(queues): Shared,
    Path(queue): Path<String>,
    Body(order): Body<Order>,
) -> Answer {
    let Order { since, until, reason, error, ids, all, include_superseded, dry_run } = order;
    let error = error.filter(|part| !part.is_empty());
    let filter = LetterFilter { since, until, reason, error, ids };
    if all != (filter == LetterFilter::default()) {
        return Err(Failure::bad_request(
            r#"give either {"all": true} or some of since, until, reason, error and ids"#,
        ));
    }
    // A task of its own, so that a closed tab or a proxy's time-out does not stop it halfway.
    let task = tokio::spawn(async move {
        let queue = queues.get(&queue)?;
        let redrive = queue.admin.redrive(&filter, include_superseded, dry_run, &|_| {}).await?;
        let noun = if redrive.redriven == 1 { "dead letter" } else { "dead letters" };
        let verb = if dry_run { "would redrive" } else { "redrove" };
        let mut result = format!("{verb} {} {noun}", count(redrive.redriven));
        if !redrive.superseded.is_empty() {
            result += &format!(
                "; left out {} that a later message of the same key has superseded, which run by their id or with include_superseded",
                count(redrive.superseded.len() as u64)
            );
        }
        if !dry_run {
            queue.note_action(&result);
        }
        let mut answer = json!(redrive);
        answer["result"] = result.into();
        Ok(Json(answer))
    });
    task.await.map_err(Failure::unavailable)?
}

fn letter(queues: &Queues, letter: &DeadLetter) -> Value {
    let key = Excerpt::of_letter(&letter.key, &letter.key_base64, letter.key_bytes);
    let value = Excerpt::of_letter(&letter.value, &letter.value_base64, letter.value_bytes);
    let headers = letter.headers.iter().map(|(name, value)| (&**name, value.as_deref()));
    json!({
        "id": letter.id,
        "address": format!("{}/{}/{}", letter.topic, letter.partition, letter.offset),
        "reason": letter.reason,
        "attempts": letter.attempts,
        "error": letter.error,
        "failed_at": letter.failed_at,
        "redriven": letter.redriven,
        "record": contents(queues, key, value, headers, None),
    })
}
