//! Tracks which partitions this ingestor reads. A task looks up the queue's topics, takes part in
//! the consumer group that divides them among the ingestors, and publishes the result to the
//! ingestor's loop.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use offramp_config::Queue;
use offramp_core::{Partition, TopicId};
use offramp_kafka::{Catalog, Cluster, Error, Membership};
use offramp_runtime::Context;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

/// How often the topics are looked up. `EAGER_REFRESH` applies while some are missing.
const REFRESH: Duration = Duration::from_secs(5);
const EAGER_REFRESH: Duration = Duration::from_secs(1);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Assignment {
    pub partitions: BTreeMap<Partition, TopicId>,
    /// An estimate of the number of ingestors, from the fraction of the partitions assigned to this
    /// one.
    pub ingestors: u64,
    /// Why the group has refused this member, if it has.
    pub refusal: Option<String>,
}

/// Keeps `assignments` up to date until it is stopped, and then leaves the group.
pub(crate) async fn follow(
    cx: Context,
    queue: Arc<Queue>,
    cluster: Cluster,
    mut membership: Membership,
    assignments: watch::Sender<Assignment>,
) {
    let kafka = cx.health.watch(cluster.name());
    let look_up = |pause| {
        let (cluster, queue) = (&cluster, &queue);
        async move {
            sleep(pause).await;
            // The store needs the cluster's id to tell whether the queue is this deployment's.
            cluster.id().await?;
            cluster.sources(queue).await
        }
    };
    let mut looking = pin!(look_up(Duration::ZERO));
    let (mut assigned, mut catalog) = (membership.assignment(), Catalog::default());
    let mut refusal: Option<Error> = None;
    loop {
        tokio::select! {
            () = cx.stop.cancelled() => break,
            found = &mut looking => {
                if let Some(found) = kafka.observe(found) {
                    refusal = membership.subscribe(found.topics()).err().or(refusal);
                    catalog = found;
                }
                let complete = catalog.unusable.is_empty() && !catalog.partitions.is_empty();
                looking.set(look_up(if complete { REFRESH } else { EAGER_REFRESH }));
            }
            error = membership.serve() => {
                if refusal.is_none() {
                    warn!("{error}");
                }
                refusal = Some(error);
            }
            _ = assigned.changed() => refusal = refusal.filter(|_| membership.is_dead()),
        }
        let assignment = Assignment::of(&catalog, &assigned.borrow_and_update(), refusal.as_ref());
        if assignment.partitions != assignments.borrow().partitions {
            info!(
                partitions = assignment.partitions.len(),
                of = catalog.partitions.len(),
                "assigned"
            );
        }
        assignments.send_if_modified(|old| std::mem::replace(old, assignment) != *old);
    }
    membership.leave(LEAVE_TIMEOUT).await;
}

impl Assignment {
    fn of(catalog: &Catalog, assigned: &BTreeSet<Partition>, refusal: Option<&Error>) -> Self {
        let mut partitions = catalog.partitions.clone();
        partitions.retain(|partition, _| assigned.contains(partition));
        let ingestors = catalog.partitions.len().div_ceil(partitions.len().max(1)) as u64;
        Self { partitions, ingestors, refusal: refusal.map(Error::to_string) }
    }
}
