//! The API's handlers for pausing and resuming a queue, a topic or a partition.

use axum::extract::{Path, State};
use offramp_admin::PauseResult;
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
    let result = queue.admin.pause(&request.into()).await?;
    Ok(queue.action_response(describe(&result, "is paused")))
}

pub(crate) async fn resume(
    State(queues): QueuesState,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(request): Body<ScopeRequest>,
) -> ApiResult<ActionResult> {
    let queue = queues.get(&queue)?;
    let result = queue.admin.resume(&request.into()).await?;
    Ok(queue.action_response(describe(&result, "runs again")))
}

fn describe(result: &PauseResult, state: &str) -> String {
    let warning = result.warning().map(|warning| format!("; {warning}"));
    format!("{} {state}{}", result.scope, warning.unwrap_or_default())
}
