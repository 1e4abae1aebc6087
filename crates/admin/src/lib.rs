//! What operators see of a queue, and do to it. Internal: nothing here is a stable API.
//!
//! It works from Redis and Kafka alone, with or without any service running, and serves the
//! command line and the console alike. It never prints.

mod dead;
mod diagnosis;
mod drain;
mod message;
mod order_problems;
mod parked;
mod partitions;
mod pause;
mod redrive;
mod retention;
mod shell;
mod staged;
mod status;
mod status_report;
mod superseded;
mod tenant_problems;
mod tenants;
mod transactions;
mod unreadable_fields;
mod upgrade;
mod words;

use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Config, Kafka, Queue};
use offramp_kafka::Cluster;
use offramp_seek::Seeker;
use offramp_store::Store;

pub use offramp_core::count;

pub use crate::dead::{DeadLetter, LetterCursor, LetterFilter, LetterPage};
pub use crate::drain::Drained;
pub use crate::message::{MessageAddress, MessageLocation};
pub use crate::partitions::PartitionDetail;
pub use crate::pause::{PauseResult, PauseTarget};
pub use crate::redrive::Redrive;
use crate::retention::RetentionCache;
pub use crate::status::{KafkaView, Survey};
pub use crate::status_report::StatusReport;
pub use crate::superseded::Superseded;
pub use crate::tenants::reported_tenants;
use crate::words::Describer;
pub use crate::words::roughly;

/// An operator's handle on one queue. Each module of this crate adds its operations as methods.
#[derive(Clone)]
pub struct Admin {
    pub queue: Arc<Queue>,
    pub store: Store,
    pub cluster: Cluster,
    kafka: Kafka,
    retention: RetentionCache,
}

/// The long tasks of operators' commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    ReadingLetters,
    ReadingRedrives,
    FindingLaterRecords,
    AwaitingOtherRedrive,
    Redriving,
    AwaitingCalls,
    /// A drain runs the unfinished messages that lie below finished ones. Its total is in offsets.
    FinishingEarlierMessages,
    Committing,
}

impl std::fmt::Display for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::ReadingLetters => "reading dead letters",
            Self::ReadingRedrives => "reading earlier redrives",
            Self::FindingLaterRecords => "looking for later records",
            Self::AwaitingOtherRedrive => "waiting for another redrive",
            Self::Redriving => "redriving",
            Self::AwaitingCalls => "waiting for running calls",
            Self::FinishingEarlierMessages => "finishing earlier messages",
            Self::Committing => "committing",
        })
    }
}

/// How far a long task has come.
#[derive(Clone, Copy, Debug)]
pub struct TaskProgress {
    pub task: Task,
    pub done: u64,
    pub total: u64,
}

/// A callback for a long task's progress. Pass `&|_| {}` to ignore it.
pub type OnProgress<'a> = &'a (dyn Fn(TaskProgress) + Sync);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {server}: {error}; {}", error.remedy())]
    Redis { server: String, error: offramp_store::Error },
    #[error(transparent)]
    Kafka(#[from] offramp_kafka::Error),
    /// The request is not possible in the queue's current state.
    #[error("{0}")]
    Refused(String),
}

impl Admin {
    /// Opens the queue with a new Redis client of its own, which suits a command that acts on one
    /// queue. No server is contacted yet. Use [`Self::over`] to share an existing client.
    pub fn new(
        config: &Config,
        queue: &Arc<Queue>,
        cluster: &Cluster,
    ) -> Result<Self, offramp_config::Error> {
        Ok(Self::over(config, queue, cluster, &Store::new(config, queue)?))
    }

    /// Like [`Self::new`], but uses the caller's `store` and its Redis connections instead of
    /// creating new ones, and so cannot fail.
    pub fn over(config: &Config, queue: &Arc<Queue>, cluster: &Cluster, store: &Store) -> Self {
        let kafka = config.kafka.clone();
        Self {
            queue: queue.clone(),
            store: store.clone(),
            cluster: cluster.clone(),
            kafka,
            retention: RetentionCache::default(),
        }
    }

    /// Fetches the Kafka cluster's id, which the store needs to detect that a queue belongs to
    /// another deployment. Failure is ignored, since operators must be able to act without Kafka.
    async fn identify_cluster(&self) {
        if self.kafka.cluster_id.get().is_none() {
            let _ = tokio::time::timeout(Duration::from_secs(2), self.cluster.id()).await;
        }
    }

    pub fn seeker(&self) -> Seeker<'_> {
        Seeker { queue: &self.queue, store: &self.store, cluster: &self.cluster }
    }

    /// Converts the error of a seek to this crate's, adding the server's name if Redis failed.
    pub fn name_server<T>(&self, result: Result<T, offramp_seek::Error>) -> Result<T, Error> {
        match result {
            Ok(value) => Ok(value),
            Err(offramp_seek::Error::Redis(error)) => self.redis(Err(error)),
            Err(offramp_seek::Error::Kafka(error)) => Err(error.into()),
            Err(offramp_seek::Error::Refused(why)) => Err(Error::Refused(why)),
        }
    }

    /// Names the server in an error from Redis.
    fn redis<T>(&self, result: Result<T, offramp_store::Error>) -> Result<T, Error> {
        result.map_err(|error| Error::Redis { server: self.store.name().to_owned(), error })
    }
}
