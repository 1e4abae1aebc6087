//! The API's error type. Every error response has the body `{"error": "cause; remedy"}`.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Debug)]
pub(crate) struct ApiError(pub StatusCode, pub String);

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Failure")]
pub(crate) struct ErrorBody {
    /// The cause and, after a semicolon, the remedy.
    error: String,
}

impl ApiError {
    pub fn bad_request(why: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, why.to_string())
    }

    pub fn not_found(why: impl ToString) -> Self {
        Self(StatusCode::NOT_FOUND, why.to_string())
    }

    pub fn unavailable(why: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, why.to_string())
    }
}

impl From<offramp_admin::Error> for ApiError {
    fn from(error: offramp_admin::Error) -> Self {
        match error {
            offramp_admin::Error::Refused(why) => Self(StatusCode::CONFLICT, why),
            error => Self::unavailable(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}
