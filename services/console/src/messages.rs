//! The API's handlers for listing parked messages, and for showing, retrying or dead-lettering one.

use axum::Json;
use axum::extract::{Path, State};
use jiff::Timestamp;
use offramp_admin::{MessageAddress, MessageLocation};
use offramp_core::{Action, WaitingFor};
use offramp_protocol::{Record, instant};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{ApiResult, QueuesState};
use crate::failure::ApiError;
use crate::input::{LONGEST_PAGE, Query, QueuePath, default_page_size, page_size};
use crate::queues::{ActionResult, Queues};
use crate::record::{Excerpt, RecordContents, contents};

/// The numbers are read as text, so that a wrong one gets the same error as on the command line.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct MessagePath {
    queue: String,
    topic: String,
    #[schemars(with = "u32")]
    partition: String,
    #[schemars(with = "u64")]
    offset: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ParkedQuery {
    #[serde(default)]
    skip: usize,
    #[serde(default = "default_page_size")]
    #[schemars(range(min = 1, max = LONGEST_PAGE))]
    limit: usize,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct ParkedPage {
    total: usize,
    messages: Vec<Message>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Message {
    /// `topic/partition/offset`.
    address: String,
    state: MessageState,
    /// Where it is, and why.
    words: String,
    priority: Option<String>,
    attempts: Option<u32>,
    error: Option<String>,
    failed_at: Option<Timestamp>,
    record: Option<RecordContents>,
}

/// `out` waits only for its turn, or is running; `absent` is finished or not read yet.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum MessageState {
    Absent,
    Out,
    Behind,
    Delayed,
    Retrying,
    Held,
    Dying,
    Paused,
}

pub(crate) async fn parked(
    State(queues): QueuesState,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(page): Query<ParkedQuery>,
) -> ApiResult<ParkedPage> {
    let (queue, limit) = (queues.get(&queue)?, page_size(page.limit)?);
    let _listing = queue.lock_for_listing().await;
    let (total, page) = queue.admin.parked(page.skip, limit).await?;
    let messages = page.iter().map(|(address, located)| message(&queues, address, located));
    Ok(Json(ParkedPage { total, messages: messages.collect() }))
}

pub(crate) async fn show(
    State(queues): QueuesState,
    path: Path<MessagePath>,
) -> ApiResult<Message> {
    let (queue, address) = address(path)?;
    let located = queues.get(&queue)?.admin.locate(&address).await?;
    Ok(Json(message(&queues, &address, &located)))
}

pub(crate) async fn retry(
    State(queues): QueuesState,
    path: Path<MessagePath>,
) -> ApiResult<ActionResult> {
    act(&queues, path, Action::Retry).await
}

pub(crate) async fn give_up(
    State(queues): QueuesState,
    path: Path<MessagePath>,
) -> ApiResult<ActionResult> {
    act(&queues, path, Action::DeadLetter).await
}

async fn act(queues: &Queues, path: Path<MessagePath>, action: Action) -> ApiResult<ActionResult> {
    let (queue, address) = address(path)?;
    let queue = queues.get(&queue)?;
    let is_done = queue.admin.act_on(&address, action).await?;
    let when = if is_done { "now" } else { "once a prioritizer runs" };
    let result = match action {
        Action::Retry => format!("{address} is tried again {when}"),
        Action::DeadLetter => format!("{address} goes to {} {when}", queue.admin.queue.dead_letter),
    };
    Ok(queue.action_response(result))
}

fn address(path: Path<MessagePath>) -> Result<(String, MessageAddress), ApiError> {
    let Path(MessagePath { queue, topic, partition, offset }) = path;
    Ok((queue, format!("{topic}/{partition}/{offset}").parse().map_err(ApiError::bad_request)?))
}

fn message(queues: &Queues, address: &MessageAddress, located: &MessageLocation) -> Message {
    let details = located.details.as_ref();
    let state = match details.map(|message| (message.waiting_for, &message.history.error)) {
        None => MessageState::Absent,
        Some((WaitingFor::Worker, _)) => MessageState::Out,
        Some((WaitingFor::EarlierMessage { .. }, _)) => MessageState::Behind,
        Some((WaitingFor::Time(_), error)) if error.is_empty() => MessageState::Delayed,
        Some((WaitingFor::Time(_), _)) => MessageState::Retrying,
        Some((WaitingFor::Operator(_), _)) => MessageState::Held,
        Some((WaitingFor::DeadLetter(_), _)) => MessageState::Dying,
        Some((WaitingFor::Resume, _)) => MessageState::Paused,
    };
    let failure = details.map(|message| &message.history).filter(|past| !past.error.is_empty());
    let record = located.payload.as_deref().and_then(|payload| Record::read(payload).ok());
    let trace = details.and_then(|message| message.staged?.trace);
    Message {
        address: address.to_string(),
        state,
        words: located.words.clone(),
        priority: details.map(|message| message.priority.clone()),
        attempts: details.map(|message| message.history.attempts),
        error: failure.map(|failure| failure.error.clone()),
        failed_at: failure.map(|failure| instant(failure.failed_at)),
        record: record.map(|record| {
            let (key, value) = (record.key.map(Excerpt::of), record.value.map(Excerpt::of));
            contents(queues, key, value, record.headers, trace)
        }),
    }
}
