//! The routes. `web/openapi.json` documents them all.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::Value;

use crate::failure::Failure;
use crate::queues::Queues;
use crate::{assets, dead, messages, pausing, status};

pub(crate) type Shared = State<Arc<Queues>>;
pub(crate) type Answer = Result<Json<Value>, Failure>;

fn table() -> Vec<(&'static str, MethodRouter<Arc<Queues>>)> {
    vec![
        ("/api/status", get(status::all)),
        ("/api/scale/{queue}/{service}", get(status::scale)),
        ("/api/queues/{queue}", get(status::queue)),
        ("/api/queues/{queue}/partitions", get(status::partitions)),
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
