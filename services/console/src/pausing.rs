//! The API's handlers for pausing and resuming a queue, a topic, a partition or a tenant.

use axum::extract::{Path, State};
use offramp_admin::{PauseResult, PauseTarget};
use offramp_core::Scope;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{ApiResult, QueuesState};
use crate::failure::ApiError;
use crate::input::{Body, QueuePath};
use crate::queues::ActionResult;

/// Without any field, the whole queue.
#[derive(Default, Deserialize, JsonSchema)]
// Ignoring a misspelt field would pause or resume the whole queue.
#[serde(deny_unknown_fields)]
#[schemars(rename = "Part")]
pub(crate) struct ScopeRequest {
    topic: Option<String>,
    partition: Option<u16>,
    /// Not together with `topic` or `partition`.
    tenant: Option<String>,
}

impl ScopeRequest {
    fn target(self) -> Result<PauseTarget, ApiError> {
        let scope = Scope { topic: self.topic, partition: self.partition.map(i32::from) };
        PauseTarget::new(scope, self.tenant).map_err(ApiError::bad_request)
    }
}

pub(crate) async fn pause(
    State(queues): QueuesState,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(request): Body<ScopeRequest>,
) -> ApiResult<ActionResult> {
    let queue = queues.get(&queue)?;
    let result = queue.admin.pause(&request.target()?).await?;
    Ok(queue.action_response(describe(&result, "is paused")))
}

pub(crate) async fn resume(
    State(queues): QueuesState,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(request): Body<ScopeRequest>,
) -> ApiResult<ActionResult> {
    let queue = queues.get(&queue)?;
    let result = queue.admin.resume(&request.target()?).await?;
    let state = if result.was_not_paused { "was not paused" } else { "runs again" };
    Ok(queue.action_response(describe(&result, state)))
}

fn describe(result: &PauseResult, state: &str) -> String {
    let warning = result.warning().map(|warning| format!("; {warning}"));
    format!("{} {state}{}", result.target, warning.unwrap_or_default())
}
