//! The topics and partitions that an operator has paused or is draining. Both come down to an
//! offset limit for each partition, which the ingestor and the scheduler obey.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::{Offset, Partition};

/// A part of a queue. The default is all of it; a number alone means that partition of every topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    pub topic: Option<String>,
    pub partition: Option<i32>,
}

impl Scope {
    pub fn is_whole(&self) -> bool {
        *self == Self::default()
    }

    pub fn covers(&self, partition: &Partition) -> bool {
        self.topic.as_deref().is_none_or(|topic| *topic == *partition.topic)
            && self.partition.is_none_or(|number| number == partition.number)
    }

    pub fn contains(&self, other: &Self) -> bool {
        (self.topic.is_none() || self.topic == other.topic)
            && (self.partition.is_none() || self.partition == other.partition)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        (self.topic.is_none() || other.topic.is_none() || self.topic == other.topic)
            && self.partition.zip(other.partition).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.topic, self.partition) {
            (None, None) => write!(f, "the queue"),
            (Some(topic), None) => write!(f, "topic {topic}"),
            (None, Some(number)) => write!(f, "partition {number} of every topic"),
            (Some(topic), Some(number)) => write!(f, "partition {topic}/{number}"),
        }
    }
}

/// The offset at which a drain stops each partition. A partition that is absent does not run at
/// all.
pub type DrainBoundary = BTreeMap<Partition, Offset>;

/// The paused parts of a queue. A pause of the whole queue is stored separately, and only stops
/// workers from claiming.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pauses {
    pub scopes: Vec<Scope>,
    pub tenants: BTreeSet<String>,
    /// While a drain has set a boundary, `scopes` and `tenants` are ignored.
    pub boundary: Option<DrainBoundary>,
}

impl Pauses {
    pub fn is_empty(&self) -> bool {
        self.scopes.is_empty() && self.tenants.is_empty() && self.boundary.is_none()
    }

    pub fn stops_tenant(&self, tenant: &str) -> bool {
        self.boundary.is_none() && self.tenants.contains(tenant)
    }

    /// The offset from which the partition's messages are neither staged nor run.
    pub fn limit(&self, partition: &Partition) -> Offset {
        match &self.boundary {
            Some(boundary) => boundary.get(partition).copied().unwrap_or(0),
            None if self.scopes.iter().any(|scope| scope.covers(partition)) => 0,
            None => Offset::MAX,
        }
    }
}
