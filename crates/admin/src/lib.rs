//! What operators see of a queue, and do to it. Internal: nothing here is a stable API.
//!
//! It works from Redis and Kafka alone, with or without any service running, and serves the
//! command line and the console alike. It never prints.

mod checkup;
mod dead;
mod diagnosis;
mod drain;
mod kafka_problems;
mod message;
mod order_problems;
mod parked;
mod partitions;
mod pause;
mod redrive;
mod scope;
mod seek;
mod staged;
mod status;
mod superseded;
mod words;

use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Config, Kafka, Queue};
use offramp_kafka::Cluster;
use offramp_store::Store;

pub use offramp_core::count;

pub use crate::checkup::Checkup;
pub use crate::dead::{DeadLetter, LetterCursor, LetterFilter, LetterPage};
pub use crate::drain::{Drained, FILLING};
pub use crate::kafka_problems::{kafka_problem, missing_topics};
pub use crate::message::{Located, MessageAddress};
pub use crate::partitions::PartitionDetail;
pub use crate::redrive::Redrive;
pub use crate::status::{KafkaView, Survey};
pub use crate::superseded::Superseded;
pub use crate::words::{describe, roughly};

/// One queue, from outside.
#[derive(Clone)]
pub struct Admin {
    pub queue: Arc<Queue>,
    pub store: Store,
    pub cluster: Cluster,
    kafka: Kafka,
}

/// How far something long has come.
#[derive(Clone, Copy, Debug)]
pub struct Stride {
    pub doing: &'static str,
    pub done: u64,
    pub total: u64,
}

/// Hears of each stride; `&|_| {}` for a caller that does not care.
pub type OnStride<'a> = &'a (dyn Fn(Stride) + Sync);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {server}: {error}; {}", error.remedy())]
    Redis { server: String, error: offramp_store::Error },
    #[error(transparent)]
    Kafka(#[from] offramp_kafka::Error),
    /// The request makes no sense as the queue stands.
    #[error("{0}")]
    Refused(String),
}

impl Admin {
    /// Contacts no server yet. Queues may share a `cluster`.
    pub fn new(
        config: &Config,
        queue: &Arc<Queue>,
        cluster: &Cluster,
    ) -> Result<Self, offramp_config::Error> {
        Ok(Self::over(config, queue, cluster, &Store::new(config, queue)?))
    }

    /// For a service, which has its connections already.
    pub fn over(config: &Config, queue: &Arc<Queue>, cluster: &Cluster, store: &Store) -> Self {
        let kafka = config.kafka.clone();
        Self { queue: queue.clone(), store: store.clone(), cluster: cluster.clone(), kafka }
    }

    /// Asks Kafka for its cluster's id, by which Redis refuses a queue of another deployment. An
    /// operator must be able to act while Kafka is down, so this does not insist.
    async fn identify_cluster(&self) {
        if self.kafka.cluster_id.get().is_none() {
            let _ = tokio::time::timeout(Duration::from_secs(2), self.cluster.id()).await;
        }
    }

    /// Names the server in an error from Redis.
    fn redis<T>(&self, result: Result<T, offramp_store::Error>) -> Result<T, Error> {
        result.map_err(|error| Error::Redis { server: self.store.name().to_owned(), error })
    }
}
