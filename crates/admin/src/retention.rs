//! The part of the diagnosis that warns of a backlog which retention is about to delete.
//! Offramp copies only what is staged or parked; the rest is Kafka's to keep, as for any consumer.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use offramp_core::{Cursor, Partition};
use offramp_kafka::{Cluster, Retention};
use offramp_protocol::status::QueueStatus;
use offramp_protocol::{Code, Problem};
use offramp_store::Overview;

use crate::{KafkaView, count, roughly};

/// The estimate takes several requests, and changes slowly.
const CACHE_LIFE: Duration = Duration::from_secs(5);

type Retentions = BTreeMap<Partition, Retention>;

#[derive(Clone, Default)]
pub(crate) struct RetentionCache(Arc<Mutex<Option<(Retentions, Instant)>>>);

impl RetentionCache {
    /// The retention of these partitions, or of those that were asked for a moment ago. It is only
    /// for a warning, so it leaves out what Kafka does not answer.
    pub async fn get(&self, cluster: &Cluster, partitions: Vec<Partition>) -> Retentions {
        let cached = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((found, _)) = cached().as_ref().filter(|(_, at)| at.elapsed() < CACHE_LIFE) {
            return found.clone();
        }
        let found = cluster.retention(partitions).await.unwrap_or_default();
        cached().insert((found, Instant::now())).0.clone()
    }
}

pub(crate) fn backlogs_near_retention(
    kafka: &KafkaView,
    redis: &Overview,
    status: &QueueStatus,
) -> impl Iterator<Item = Problem> {
    let faster = match status.limited_by_tenants() {
        0 => "add workers and lift any pause",
        _ => "add workers and see to the tenants that are held back",
    };
    kafka.retention.iter().filter_map(move |(partition, retention)| {
        let cursor = redis.cursors.get(partition).map(Cursor::next);
        let progress = redis.progress.iter().find(|of| of.partition == *partition);
        let cursor = progress.and_then(|of| of.backlog_start).or(cursor);
        let first = cursor.or(kafka.committed.get(partition).copied())?.max(retention.log_start);
        let end = retention.aging_below.min(*kafka.stable_ends.get(partition)?);
        let life = roughly(retention.life.filter(|_| first < end)?);
        let message = format!(
            "up to {} unread records of {partition} are older than half of the {life} for which \
             Kafka keeps them",
            count(end.abs_diff(first))
        );
        let remedy = format!(
            "raise the topic's retention, or {faster}, so that they are read before Kafka deletes \
             them"
        );
        Some(Problem::new(Code::RetentionNear, redis.now, message, remedy).at(partition, first))
    })
}
