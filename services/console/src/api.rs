//! The routes, and those that describe queues. `web/openapi.json` documents them all.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use futures_util::future::join_all;
use offramp_admin::{Checkup, roughly};
use offramp_protocol::status::{QueueStatus, Status};
use offramp_protocol::{Scale, instant};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::input::Query;
use crate::queues::Queues;
use crate::{assets, dead, messages, pausing};

pub(crate) type Shared = State<Arc<Queues>>;
pub(crate) type Answer = Result<Json<Value>, Failure>;

fn table() -> Vec<(&'static str, MethodRouter<Arc<Queues>>)> {
    vec![
        ("/api/status", get(status)),
        ("/api/scale/{queue}/{service}", get(scale)),
        ("/api/queues/{queue}", get(queue)),
        ("/api/queues/{queue}/partitions", get(partitions)),
        ("/api/queues/{queue}/pause", post(pausing::pause)),
        ("/api/queues/{queue}/resume", post(pausing::resume)),
        ("/api/queues/{queue}/dead", get(dead::list)),
        ("/api/queues/{queue}/dead/redrive", post(dead::redrive)),
        ("/api/queues/{queue}/parked", get(messages::parked)),
        ("/api/queues/{queue}/messages/{topic}/{partition}/{offset}", get(messages::show)),
        ("/api/queues/{queue}/messages/{topic}/{partition}/{offset}/retry", post(messages::retry)),
        (
            "/api/queues/{queue}/messages/{topic}/{partition}/{offset}/dead-letter",
            post(messages::give_up),
        ),
    ]
}

pub(crate) fn routes(queues: Queues) -> Router {
    let router = table().into_iter().fold(assets::routes(), |all, (path, to)| all.route(path, to));
    let wrong_method = "this path takes another method; the Allow header names it";
    router
        .fallback(async || Failure::not_found("there is no such path; /openapi.json lists them"))
        .method_not_allowed_fallback(async move || {
            Failure(StatusCode::METHOD_NOT_ALLOWED, wrong_method.to_owned())
        })
        .with_state(Arc::new(queues))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StatusQuery {
    partitions: Option<bool>,
}

async fn status(State(queues): Shared, Query(query): Query<StatusQuery>) -> Response {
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

async fn scale(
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
async fn queue(State(queues): Shared, Path(queue): Path<String>) -> Answer {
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

async fn partitions(State(queues): Shared, Path(queue): Path<String>) -> Answer {
    let queue = queues.get(&queue)?;
    match &*queue.checkup().await {
        Checkup::Measured(survey) => {
            Ok(Json(json!({ "partitions": queue.admin.partition_details(survey) })))
        }
        Checkup::Unmeasured { problems, .. } => {
            Err(Failure::unavailable(format!("{}; {}", problems[0].message, problems[0].remedy)))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The scenarios call each of these operations, and hold its answer against its schema.
    #[test]
    fn openapi_lists_exactly_the_routes() {
        let document: Value = serde_json::from_str(include_str!("../web/openapi.json")).unwrap();
        let listed = document["paths"].as_object().unwrap().keys().map(String::as_str);
        let served = table().into_iter().map(|(path, _)| path);
        assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(served));
        assert_eq!(document["info"]["version"], env!("CARGO_PKG_VERSION"));
    }
}
