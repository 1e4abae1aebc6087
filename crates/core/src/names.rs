//! The identifiers of partitions, topics, batches and messages, which all services share.

use std::fmt;
use std::sync::Arc;

/// A partition of a Kafka topic. Shown as `topic/number`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Partition {
    pub topic: Arc<str>,
    pub number: i32,
}

impl Partition {
    pub fn new(topic: impl Into<Arc<str>>, number: i32) -> Self {
        Self { topic: topic.into(), number }
    }

    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Option<Self> {
        let (topic, number) = text.rsplit_once('/')?;
        Some(Self::new(topic, number.parse().ok()?))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic, self.number)
    }
}

/// Kafka's id of a topic, which changes when the topic is re-created. Zero on brokers without ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub [u8; 16]);

impl TopicId {
    /// Whether both ids are known and differ.
    pub fn contradicts(self, other: Self) -> bool {
        self != other && self != Self::default() && other != Self::default()
    }
}

/// A random identifier for one version of a piece of state. A counter would not do, because it
/// could repeat a value after Redis fails over to an older copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The random identifier of a batch, a group of records that is stored in Redis as one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchId(pub u64);

/// One revision of a batch's payloads. Copying a mostly finished batch makes the next revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PayloadId {
    pub batch: BatchId,
    pub revision: u8,
}

impl fmt::Display for PayloadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}.{}", self.batch.0, self.revision)
    }
}

/// A staged message. Its ordinal stays the same in every revision of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageRef {
    pub batch: BatchId,
    pub ordinal: u16,
}

/// A trace id followed by a span id.
pub type TraceContext = [u8; 24];
