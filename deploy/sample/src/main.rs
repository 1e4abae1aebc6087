//! A stand-in for your own service: it pretends to send mail, and continues each message's trace.
//! It uses none of Offramp's crates, since a handler needs only HTTP.
//!
//! Usage: `sample-handler ADDRESS`, with the collector in `OTEL_EXPORTER_OTLP_ENDPOINT`.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, Tracer, TracerProvider};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let address = std::env::args().nth(1).context("usage: sample-handler ADDRESS")?;
    let exporter = SpanExporter::builder().with_tonic().build()?;
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let routes = Router::new()
        .route("/send", post(send))
        .route("/healthz", get(async || "ok\n"))
        .with_state(provider.tracer("sample-handler"));
    let listener =
        TcpListener::bind(&address).await.with_context(|| format!("listening on {address}"))?;
    Ok(axum::serve(listener, routes).await?)
}

async fn send(State(tracer): State<SdkTracer>, headers: HeaderMap, mail: String) -> Response {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let carrier = HashMap::from([("traceparent".to_owned(), header("traceparent").to_owned())]);
    let parent = TraceContextPropagator::new().extract(&carrier);
    let mut span = tracer.start_with_context("send mail", &parent);
    tokio::time::sleep(Duration::from_millis(fastrand::u64(100..300))).await;
    span.end();

    if !mail.contains('@') {
        let give_up = [("Offramp-Outcome", "reject")];
        (StatusCode::UNPROCESSABLE_ENTITY, give_up, "no such address").into_response()
    } else if mail.contains("@flaky.") && header("Offramp-Attempt") == "1" {
        (StatusCode::INTERNAL_SERVER_ERROR, "mailbox full").into_response()
    } else {
        StatusCode::NO_CONTENT.into_response()
    }
}
