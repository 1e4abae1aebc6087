//! The API's handlers for pausing and resuming a queue, a topic or a partition.

use axum::extract::{Path, State};
use offramp_core::Scope;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{Answer, Shared};
use crate::input::{Body, QueuePath};
use crate::queues::ActionResult;

/// Without either field, the whole queue.
#[derive(Default, Deserialize, JsonSchema)]
// Ignoring a misspelt field would pause or resume the whole queue.
#[serde(deny_unknown_fields)]
pub(crate) struct Part {
    topic: Option<String>,
    partition: Option<u16>,
}

impl From<Part> for Scope {
    fn from(Part { topic, partition }: Part) -> Self {
        Self { topic, partition: partition.map(i32::from) }
    }
}

pub(crate) async fn pause(
    State(queues): Shared,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(part): Body<Part>,
) -> Answer<ActionResult> {
    let queue = queues.get(&queue)?;
    let scope = queue.admin.pause(&part.into()).await?;
    Ok(queue.acted(format!("{scope} is paused")))
}

pub(crate) async fn resume(
    State(queues): Shared,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(part): Body<Part>,
) -> Answer<ActionResult> {
    let queue = queues.get(&queue)?;
    let scope = queue.admin.resume(&part.into()).await?;
    Ok(queue.acted(format!("{scope} runs again")))
}
