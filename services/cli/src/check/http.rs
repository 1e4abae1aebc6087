//! The part of `offramp check` that tries the connection and certificate of each HTTP handler. No
//! request is sent, since a handler might treat any request as a message.

use std::sync::Arc;

use futures_util::future::join_all;
use offramp_config::{Handler, Queue};

use super::Findings;

pub async fn check(queues: &[Arc<Queue>]) -> anyhow::Result<Findings> {
    let attempts = queues.iter().filter_map(|queue| {
        let Handler::Http(http) = &queue.handler else { return None };
        Some(async move { (&queue.name, &http.url, offramp_worker::reach_http(http).await) })
    });
    let mut findings = Findings::default();
    for (queue, url, attempt) in join_all(attempts).await {
        match attempt? {
            Ok(()) => {
                findings.ok(format_args!("queue {queue}: the handler at {url} takes connections"))
            }
            Err(reason) => {
                let remedy = match reason.contains("certificate") {
                    true => {
                        "ca_file must name its authority or its own certificate, and url a host in \
                         its certificate"
                    }
                    false => "url must name its scheme, host and port, and it must be running",
                };
                findings.fail(format_args!("queue {queue}: {reason}; the handler's {remedy}"));
            }
        }
    }
    Ok(findings)
}
