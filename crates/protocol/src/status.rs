//! The JSON of `offramp status`. A figure that could not be measured is null, never zero.

use offramp_core::Offset;
use serde::{Deserialize, Serialize};

use crate::Problem;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Status<Q = QueueStatus> {
    pub queues: Vec<Q>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueStatus {
    pub name: String,
    /// When it was measured, on Redis's clock.
    pub time: jiff::Timestamp,
    pub paused: bool,
    /// In Kafka and not staged.
    pub unread: Option<u64>,
    /// How many of those are in paused topics and partitions, or beyond the boundary of a drain.
    #[serde(default)]
    pub unread_paused: u64,
    /// How many of the others are in or behind a transaction that is still open.
    #[serde(default)]
    pub unread_behind_transaction: u64,
    pub ready: u64,
    /// Claimed by a worker.
    pub running: u64,
    pub blocked: u64,
    /// Includes messages that wait for their dead letter to be written.
    pub parked: u64,
    /// The sum of the partitions' ends, which grows as records arrive.
    pub arrived_total: Option<u64>,
    pub done_total: u64,
    pub dead_total: u64,
    pub failed_total: u64,
    pub unknown_priority_total: u64,
    pub workers: u64,
    pub staged_bytes: u64,
    pub parked_bytes: u64,
    pub priorities: Vec<PriorityStatus>,
    pub problems: Vec<Problem>,
    pub partitions: Vec<PartitionStatus>,
    pub services: Vec<ServiceStatus>,
}

impl QueueStatus {
    /// The unread records that the ingestors may stage.
    pub fn unread_runnable(&self) -> Option<u64> {
        let kept_back = self.unread_paused + self.unread_behind_transaction;
        self.unread.map(|unread| unread.saturating_sub(kept_back))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PriorityStatus {
    pub name: String,
    pub ready: u64,
    pub running: u64,
    pub blocked: u64,
    pub parked: u64,
    pub oldest_ready_age_seconds: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    pub committed: Option<Offset>,
    pub end: Option<Offset>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub service: String,
    pub name: String,
    /// False while it stands by for the lease.
    pub active: bool,
}
