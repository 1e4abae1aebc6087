//! Pausing and resuming a queue, or a part of it.

use axum::extract::{Path, State};
use offramp_core::Scope;
use serde::Deserialize;

use crate::api::{Answer, Shared};
use crate::input::Body;

/// Strict, since a misspelt part that was ignored would mean the whole queue.
#[derive(Default, Deserialize)]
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
    Path(queue): Path<String>,
    Body(part): Body<Part>,
) -> Answer {
    let queue = queues.get(&queue)?;
    let scope = queue.admin.pause(&part.into()).await?;
    Ok(queue.acted(format!("{scope} is paused")))
}

pub(crate) async fn resume(
    State(queues): Shared,
    Path(queue): Path<String>,
    Body(part): Body<Part>,
) -> Answer {
    let queue = queues.get(&queue)?;
    let scope = queue.admin.resume(&part.into()).await?;
    Ok(queue.acted(format!("{scope} runs again")))
}
