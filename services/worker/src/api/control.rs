//! Pausing, resuming and seeking, for the whole fleet.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context as _;
use offramp_config::Queue;
use offramp_core::{Scope, Timestamp};
use offramp_protocol::{SeekAnswer, SeekTarget};
use offramp_store::Store;

use crate::{Config, Error};

/// Beyond a lease, in which a standby takes over from a committer that has died.
const SEEK_PATIENCE: Duration = Duration::from_secs(5);

/// Does what `offramp pause`, `resume` and `seek` do, to a queue with any type of handler.
///
/// It acts on the queue, and so on every worker, not only those in this process. Unlike a worker
/// it does not wait for a Redis that is down: the call fails.
///
/// ```no_run
/// use offramp_worker::{Config, Control, SeekTo};
///
/// # async fn example(config: Config) -> Result<(), offramp_worker::Error> {
/// let orders = Control::new(&config, "shop")?.topic("orders");
/// orders.pause().await?;
/// orders.clone().partition(3).seek(SeekTo::Offset(1200)).await?;
/// orders.resume().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Control {
    queue: Arc<Queue>,
    store: Store,
    scope: Scope,
}

/// Where a seek goes, in each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SeekTo {
    /// The first record that Kafka still has.
    Earliest,
    /// The end: whatever is unfinished is skipped.
    Latest,
    /// This offset.
    Offset(i64),
    /// The first record at or after this time, or else the end.
    Time(SystemTime),
}

impl Control {
    /// Controls the whole queue. It connects to nothing yet.
    pub fn new(config: &Config, queue: &str) -> Result<Self, Error> {
        offramp_runtime::install_tls_provider();
        let queue = config.settings.queue(queue).map_err(Error::new)?.clone();
        let store = Store::new(&config.settings.redis, &queue).map_err(Error::new)?;
        Ok(Self { queue, store, scope: Scope { topic: None, partition: None } })
    }

    /// Narrows it to one topic.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.scope.topic = Some(topic.into());
        self
    }

    /// Narrows it to the partitions of this number.
    pub fn partition(mut self, partition: i32) -> Self {
        self.scope.partition = Some(partition);
        self
    }

    /// Starts no more messages, also after a restart. Those that are claimed still finish.
    pub async fn pause(&self) -> Result<(), Error> {
        self.check_scope()?;
        self.heard(self.store.pause(&self.scope, true).await)
    }

    /// Lifts this pause and those within it, but none that is wider.
    pub async fn resume(&self) -> Result<(), Error> {
        self.check_scope()?;
        self.heard(self.store.pause(&self.scope, false).await)
    }

    /// Moves the group's offsets, and returns once they have moved. The queue's committer does it,
    /// so one must be running. Under exactly-once a seek backwards is refused.
    pub async fn seek(&self, to: SeekTo) -> Result<(), Error> {
        self.check_scope()?;
        let target = match to {
            SeekTo::Earliest => SeekTarget::Earliest,
            SeekTo::Latest => SeekTarget::Latest,
            SeekTo::Offset(offset @ 0..) => SeekTarget::Offset(offset),
            SeekTo::Offset(offset) => {
                return Err(Error::config(format!(
                    "offsets count from 0, so there is no {offset}"
                )));
            }
            SeekTo::Time(time) => {
                let millis = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                SeekTarget::Time(Timestamp(millis.as_millis().min(i64::MAX as u128) as u64))
            }
        };
        let patience = self.queue.lease + SEEK_PATIENCE;
        match self.heard(self.store.request_seek(&self.scope, target, patience).await)? {
            SeekAnswer::Moved(_) => Ok(()),
            SeekAnswer::Failed(why) => Err(Error::new(anyhow::Error::msg(why))),
        }
    }

    /// A misspelt topic would pause nothing, in silence.
    fn check_scope(&self) -> Result<(), Error> {
        let (Queue { name, topics, .. }, Scope { topic, partition }) = (&*self.queue, &self.scope);
        let missing = match (topic, *partition) {
            (Some(topic), _) if !topics.matches(topic) => format!("topic {topic:?}"),
            (_, Some(number @ ..0)) => format!("partition {number}"),
            (Some(topic), Some(number)) if !topics.includes(topic, number) => {
                format!("partition {topic}/{number}")
            }
            _ => return Ok(()),
        };
        Err(Error::config(format!("queue {name} reads no {missing}; see queues.{name}.topics")))
    }

    fn heard<T>(&self, answer: Result<T, offramp_store::Error>) -> Result<T, Error> {
        answer.with_context(|| format!("cannot use {}", self.store.name())).map_err(Error::new)
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control")
            .field("queue", &self.queue.name)
            .field("topic", &self.scope.topic)
            .field("partition", &self.scope.partition)
            .finish_non_exhaustive()
    }
}
