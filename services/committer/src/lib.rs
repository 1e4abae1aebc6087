//! The committer keeps the group's offsets and writes dead letters.
//! Internal: nothing here is a stable API.
//!
//! It is the only reader and writer of the group's offsets, and opens each partition for the
//! ingestors. It never decides that a message is finished.

mod confirmed;
mod ends;
mod letters;
mod metadata_builder;
mod metrics;
mod notices;
mod retired;
mod round;
mod seeks;
mod standby;
mod views;

mod traces;

use std::sync::Arc;
use std::time::Duration;

use offramp_config::Queue;
use offramp_core::Delivery;
use offramp_kafka::Cluster;
use offramp_runtime::{Context, Dependency, Service, instance_name};
use offramp_store::{Presence, Store, Stores};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::warn;

use crate::letters::Letters;
use crate::metrics::Metrics;
use crate::round::Rounds;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long the last commit may take. If it fails, Redis still knows what is finished.
const LAST_ROUND: Duration = Duration::from_millis(1500);

/// What the committer's two loops share.
struct Committer {
    cx: Context,
    queue: Arc<Queue>,
    store: Store,
    /// The blocking connection of `store` is busy waiting for dead letters.
    requests: Store,
    cluster: Cluster,
    presence: Presence,
    redis: Dependency,
    kafka: Dependency,
    metrics: Metrics,
}

/// Commits or stands by until it is stopped, and then commits once more.
pub async fn run(
    cx: Context,
    queue: Arc<Queue>,
    stores: Stores,
    cluster: Cluster,
) -> anyhow::Result<()> {
    let store = stores.open(&queue)?;
    let committer = Committer {
        presence: Presence::exclusive(&store, &queue, Service::Committer.name(), instance_name()),
        requests: stores.open(&queue)?,
        redis: cx.health.watch(store.name()),
        kafka: cx.health.watch(cluster.name()),
        metrics: Metrics::new(&cx, &queue),
        cx,
        queue,
        store,
        cluster,
    };
    tokio::join!(committer.commit(), Letters::new(&committer).run());
    committer.presence.leave().await;
    Ok(())
}

impl Committer {
    async fn commit(&self) {
        let mut rounds = Rounds::new(self);
        // A round that is cut short is no worse than a crash, and the last one mends it.
        self.cx
            .stop
            .run_until_cancelled(async {
                loop {
                    self.lead().await;
                    rounds.run().await;
                    self.serve_seeks().await;
                    self.pause(rounds.is_settled()).await;
                }
            })
            .await;
        if self.presence.leads() && timeout(LAST_ROUND, rounds.run()).await.is_err() {
            warn!("stopping without a last commit; the next committer will make it");
        }
    }

    /// Waits for the next round, which after one that found nothing to do comes late unless it is
    /// asked for. Under at-most-once work waits for it, so a request is served at once.
    async fn pause(&self, is_settled: bool) {
        let began = Instant::now();
        let is_urgent = self.queue.delivery == Delivery::AtMostOnce;
        let limit = if is_settled { self.store.idle_interval().max(INTERVAL) } else { INTERVAL };
        let heard =
            (is_settled || is_urgent) && self.requests.await_commit_request(limit).await.is_ok();
        if !(heard && is_urgent) {
            sleep_until(began + INTERVAL).await;
        }
    }
}
