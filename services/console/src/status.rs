//! The answers that describe queues: their figures, settings, partitions and wanted replicas.

use axum::Json;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use offramp_admin::{Checkup, roughly};
use offramp_protocol::status::{QueueStatus, Status};
use offramp_protocol::{Scale, instant};
use serde::Deserialize;
use serde_json::json;

use crate::api::{Answer, Shared};
use crate::failure::Failure;
use crate::input::Query;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StatusQuery {
    partitions: Option<bool>,
}

pub(crate) async fn all(State(queues): Shared, Query(query): Query<StatusQuery>) -> Response {
    let checkups = join_all(queues.all.iter().map(|queue| queue.checkup())).await;
    let status = Status { queues: checkups.iter().map(|checkup| &**checkup).collect() };
    if query.partitions != Some(false) {
        return Json(status).into_response();
    }
    let brief = |checkup: &&Checkup| match checkup.figures() {
        Some(figures) => json!(QueueStatus { partitions: Vec::new(), ..figures.clone() }),
        None => json!(checkup),
    };
    Json(Status { queues: status.queues.iter().map(brief).collect() }).into_response()
}

pub(crate) async fn scale(
    State(queues): Shared,
    Path((queue, service)): Path<(String, String)>,
) -> Result<Json<Scale>, Failure> {
    let store = &queues.get(&queue)?.admin.store;
    let service = service.to_lowercase();
    if !matches!(&*service, "worker" | "ingestor") {
        return Err(Failure::not_found("only the services worker and ingestor are scaled"));
    }
    // No token is needed here, so the answer says nothing of where Redis is.
    let unknown = |_| Failure::unavailable("Redis does not answer; /api/status says why");
    let scales = store.scales().await.map_err(unknown)?;
    let stale = match scales.into_iter().find(|(scale, _)| scale.service == service) {
        Some((scale, at)) if store.now().since(at) <= Scale::FRESH_FOR => return Ok(Json(scale)),
        Some((_, at)) => format!("the last decision is {} old", roughly(store.now().since(at))),
        None => "nothing has been decided yet".to_owned(),
    };
    Err(Failure::unavailable(format!("{stale}; check that a lag-monitor runs and reaches Kafka")))
}

/// The settings that explain a queue's figures, and its wanted replicas.
pub(crate) async fn queue(State(queues): Shared, Path(queue): Path<String>) -> Answer {
    let admin = &queues.get(&queue)?.admin;
    let (queue, store) = (&admin.queue, &admin.store);
    let scales = store.scales().await.ok().map(|scales| {
        let decision = |(scale, at): (Scale, _)| {
            let mut decision = json!(scale);
            decision["time"] = json!(instant(at));
            decision["stale"] = json!(store.now().since(at) > Scale::FRESH_FOR);
            decision
        };
        Vec::from_iter(scales.into_iter().map(decision))
    });
    Ok(Json(json!({
        "name": queue.name,
        "topics": queue.topics.to_string(),
        "group": queue.group,
        "handler": queue.handler.name(),
        "delivery": queue.delivery.name(),
        "order": queue.order.name(),
        "dead_letter": queue.dead_letter,
        "max_staged_bytes": queue.max_staged,
        "max_parked_bytes": queue.max_parked,
        "scales": scales,
    })))
}

pub(crate) async fn partitions(State(queues): Shared, Path(queue): Path<String>) -> Answer {
    let queue = queues.get(&queue)?;
    match &*queue.checkup().await {
        Checkup::Measured(survey) => {
            Ok(Json(json!({ "partitions": queue.admin.partition_details(survey) })))
        }
        Checkup::Unmeasured { problems, .. } => Err(Failure::unavailable(&problems[0])),
    }
}
