//! Single messages: where they are, what they hold, and acting on them.

use axum::Json;
use axum::extract::{Path, State};
use offramp_admin::{Located, MessageAddress};
use offramp_core::{Action, Whereabouts};
use offramp_protocol::{Record, instant};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Answer, Shared};
use crate::failure::Failure;
use crate::input::{Query, page_size};
use crate::queues::Queues;
use crate::record::{Excerpt, contents};

/// The queue, topic, partition and offset.
type Which = Path<(String, String, String, String)>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Page {
    #[serde(default)]
    skip: usize,
    limit: Option<usize>,
}

pub(crate) async fn parked(
    State(queues): Shared,
    Path(queue): Path<String>,
    Query(page): Query<Page>,
) -> Answer {
    let (queue, limit) = (queues.get(&queue)?, page_size(page.limit)?);
    let _turn = queue.heavy_read().await;
    let (total, page) = queue.admin.parked(page.skip, limit).await?;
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
    let when = if is_done { "now" } else { "once a prioritizer runs" };
    let result = match action {
        Action::Retry => format!("{address} is tried again {when}"),
        Action::DeadLetter => format!("{address} goes to {} {when}", queue.admin.queue.dead_letter),
    };
    Ok(queue.acted(result))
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
            let (key, value) = (record.key.map(Excerpt::of), record.value.map(Excerpt::of));
            contents(queues, key, value, record.headers, trace)
        }),
    })
}
