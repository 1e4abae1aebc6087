//! The HTTP endpoints that probes and Prometheus call: `/healthz`, `/readyz` and `/metrics`.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;

use crate::Context;

impl Context {
    /// The routes of `--listen`, for a service that has a server of its own to merge them into.
    pub fn health_routes(&self) -> Router {
        Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .with_state(self.clone())
    }
}

async fn ready(State(cx): State<Context>) -> (StatusCode, String) {
    let mut problems = cx.health.problems();
    if cx.stop.is_cancelled() {
        problems.push("stopping".to_owned());
    }
    if problems.is_empty() {
        return (StatusCode::OK, "ready\n".to_owned());
    }
    (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n")
}

async fn metrics(State(cx): State<Context>) -> impl IntoResponse {
    let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let down = cx.metrics.gauge("servers_down", "Servers that this process is waiting for", &[]);
    down.set(cx.health.problems().len() as f64);
    ([(header::CONTENT_TYPE, format)], cx.metrics.render())
}

#[cfg(test)]
mod tests {
    use offramp_config::Config;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use crate::{CancellationToken, Context};

    #[tokio::test]
    async fn readiness_names_what_is_down_while_liveness_holds() {
        let config = Config::parse("[queues.q]\ntopics = ['t']\nhandler.type = 'noop'").unwrap();
        let cx = Context::new(config, CancellationToken::new());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, cx.health_routes()).into_future());
        let check = async |path: &str, status: &str, body: &str| {
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
            let mut reply = String::new();
            stream.read_to_string(&mut reply).await.unwrap();
            assert!(reply[9..].starts_with(status) && reply.contains(body), "{reply}");
        };

        let redis = cx.health.watch("Redis at db:6379");
        redis.failed(&"connection refused");
        check("/readyz", "503", "waiting for Redis at db:6379: connection refused").await;
        check("/healthz", "200", "ok").await;
        redis.ok();
        check("/readyz", "200", "ready").await;
        cx.metrics.counter("done", "Done", &[("queue", "q")]).inc();
        check("/metrics", "200", "offramp_done_total{queue=\"q\"} 1").await;
        cx.stop.cancel();
        check("/readyz", "503", "stopping").await;
    }
}
