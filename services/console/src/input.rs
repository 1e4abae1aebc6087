//! Extractors for query strings and bodies. Unlike axum's own, they fail with the API's JSON error.

use std::fmt::Display;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use offramp_core::text;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::failure::ApiError;

pub(crate) const LONGEST_PAGE: usize = 200;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct QueuePath {
    pub queue: String,
}

pub(crate) struct Query<T>(pub T);

/// A JSON body. `Content-Type` is ignored, so that plain `curl -d` works, and an empty body gives
/// `T::default()`.
pub(crate) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|refusal| ApiError::bad_request(refusal.body_text()))?.0))
    }
}

impl<T: DeserializeOwned + Default, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        // A query is refused, because ignoring `?partition=3` or `?dry_run=true` would do far more
        // than the caller meant.
        if request.uri().query().is_some_and(|query| !query.is_empty()) {
            return Err(ApiError::bad_request("an action takes no query; send a JSON body"));
        }
        let bytes = Bytes::from_request(request, state).await.map_err(ApiError::bad_request)?;
        let json = text::decode(&bytes).map_err(unreadable)?;
        match json.trim_ascii() {
            "" => Ok(Self(T::default())),
            json => serde_json::from_str(json).map(Self).map_err(unreadable),
        }
    }
}

fn unreadable(error: impl Display) -> ApiError {
    ApiError::bad_request(format!("cannot read the body: {error}"))
}

pub(crate) fn default_page_size() -> usize {
    25
}

pub(crate) fn page_size(limit: usize) -> Result<usize, ApiError> {
    match limit {
        1..=LONGEST_PAGE => Ok(limit),
        _ => Err(ApiError::bad_request(format!("limit must be between 1 and {LONGEST_PAGE}"))),
    }
}
