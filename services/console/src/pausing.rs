//! The API's handlers for pausing and resuming a queue, a topic or a partition.

use axum::extract::{Path, State};
use offramp_core::Scope;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{ApiResult, QueuesState};
use crate::input::{Body, QueuePath};
use crate::queues::ActionResult;

/// Without either field, the whole queue.
#[derive(Default, Deserialize, JsonSchema)]
// Ignoring a misspelt field would pause or resume the whole queue.
#[serde(deny_unknown_fields)]
#[schemars(rename = "Part")]
pub(crate) struct ScopeRequest {
    topic: Option<String>,
    partition: Option<u16>,
}

impl From<ScopeRequest> for Scope {
    fn from(ScopeRequest { topic, partition }: ScopeRequest) -> Self {
        Self { topic, partition: partition.map(i32::from) }
    }
}

pub(crate) async fn pause(
    State(queues): QueuesState,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(request): Body<ScopeRequest>,
) -> ApiResult<ActionResult> {
    let queue = queues.get(&queue)?;
    let scope = queue.admin.pause(&request.into()).await?;
    Ok(queue.action_response(format!("{scope} is paused")))
}

pub(crate) async fn resume(
    State(queues): QueuesState,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(request): Body<ScopeRequest>,
) -> ApiResult<ActionResult> {
    let queue = queues.get(&queue)?;
    let scope = queue.admin.resume(&request.into()).await?;
    Ok(queue.action_response(format!("{scope} runs again")))
}
