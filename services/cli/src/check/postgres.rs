//! The part of `offramp check` that tries each PostgreSQL handler: the connection, the statement
//! and the tables of receipts. The statement is not executed.
//!
//! A receipt is the row that an exactly-once handler commits together with a message's effect.

use std::sync::Arc;

use futures_util::future::join_all;
use offramp_config::{Handler, Queue};

use super::Findings;

pub async fn check(queues: &[Arc<Queue>]) -> anyhow::Result<Findings> {
    let attempts = queues.iter().filter_map(|queue| {
        let Handler::Postgres(postgres) = &queue.handler else { return None };
        Some(async move { (&queue.name, offramp_worker::reach_postgres(queue, postgres).await) })
    });
    let mut findings = Findings::default();
    for (queue, attempt) in join_all(attempts).await {
        match attempt? {
            Ok(server) => findings.ok(format_args!("queue {queue}: {server} takes the statement")),
            Err(reason) => findings.fail(format_args!("queue {queue}: {reason}")),
        }
    }
    Ok(findings)
}
