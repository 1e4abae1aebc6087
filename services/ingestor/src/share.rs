//! Which partitions are this ingestor's: the queue's topics, shared out by Kafka's group protocol.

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

/// How often the topics are looked up, and how often while some are missing.
const REFRESH: Duration = Duration::from_secs(5);
const EAGER_REFRESH: Duration = Duration::from_secs(1);
const LEAVING: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Share {
    pub partitions: BTreeMap<Partition, TopicId>,
    /// How many ingestors there must be, going by the size of this share.
    pub ingestors: u64,
    /// Why the group will not have this member.
    pub refusal: Option<String>,
}

/// Keeps `shares` up to date until it is stopped, and then leaves the group.
pub(crate) async fn follow(
    cx: Context,
    queue: Arc<Queue>,
    cluster: Cluster,
    mut membership: Membership,
    shares: watch::Sender<Share>,
) {
    let kafka = cx.health.watch(cluster.name());
    let look_up = |pause| {
        let (cluster, queue) = (&cluster, &queue);
        async move {
            sleep(pause).await;
            // With its id, Redis can tell whether the queue is this deployment's.
            cluster.id().await?;
            cluster.sources(queue).await
        }
    };
    let mut looking = pin!(look_up(Duration::ZERO));
    let (mut assignment, mut catalog) = (membership.assignment(), Catalog::default());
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
            _ = assignment.changed() => refusal = refusal.filter(|_| membership.is_dead()),
        }
        let share = Share::of(&catalog, &assignment.borrow_and_update(), refusal.as_ref());
        if share.partitions != shares.borrow().partitions {
            info!(partitions = share.partitions.len(), of = catalog.partitions.len(), "assigned");
        }
        shares.send_if_modified(|old| std::mem::replace(old, share) != *old);
    }
    membership.leave(LEAVING).await;
}

impl Share {
    fn of(catalog: &Catalog, assignment: &BTreeSet<Partition>, refusal: Option<&Error>) -> Self {
        let mut partitions = catalog.partitions.clone();
        partitions.retain(|partition, _| assignment.contains(partition));
        let ingestors = catalog.partitions.len().div_ceil(partitions.len().max(1)) as u64;
        Self { partitions, ingestors, refusal: refusal.map(Error::to_string) }
    }
}
