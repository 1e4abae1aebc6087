//! The ingestor reads partitions, labels each record and stages batches in Redis.
//! Internal: nothing here is a stable API.
//!
//! It starts from the cursors in Redis and nothing else: it never reads or writes a group's offsets.

mod batch_builder;
mod due;
mod ingest;
mod ingestor;
mod metrics;
mod oversized;
mod readers;
mod share;

use std::sync::Arc;

use offramp_config::Queue;
use offramp_kafka::{Cluster, Membership};
use offramp_runtime::{Context, Service, instance_name};
use offramp_store::{Presence, Stores};
use tokio::sync::watch;
use tracing::Instrument;

use crate::ingestor::Ingestor;
use crate::share::Share;

/// Stages this process's share of the queue's partitions until it is stopped.
pub async fn run(
    cx: Context,
    queue: Arc<Queue>,
    stores: Stores,
    cluster: Cluster,
) -> anyhow::Result<()> {
    let store = stores.open(&queue)?;
    let membership = Membership::new(&cx.config.kafka, &queue)?;
    let presence = Presence::shared(&store, &queue, Service::Ingestor.name(), instance_name());
    let (shares, share) = watch::channel(Share::default());
    let ingestor = Ingestor::new(&cx, &queue, &store, &cluster, &presence, share);
    // If staging fails for good, the group must still be left.
    let done = cx.stop.child_token();
    let staging = async {
        let result = ingestor.run().await;
        done.cancel();
        result
    };
    let sharing = share::follow(
        cx.with_stop(done.clone()),
        queue.clone(),
        cluster.clone(),
        membership,
        shares,
    );
    let (sharing, staging) = tokio::join!(tokio::spawn(sharing.in_current_span()), staging);
    presence.leave().await;
    sharing?;
    staging
}
