//! The output of `offramp status --json`. A missing field fails the test that reads it.

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub queues: Vec<QueueStatus>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct QueueStatus {
    pub name: String,
    pub paused: bool,
    /// `None` while Kafka is down.
    pub unread: Option<u64>,
    pub ready: u64,
    pub running: u64,
    pub blocked: u64,
    pub parked: u64,
    /// Version 0.1.0 has none of these three.
    #[serde(default)]
    pub set_aside: u64,
    #[serde(default)]
    pub set_aside_parked: u64,
    #[serde(default)]
    pub index_bytes: u64,
    pub done_total: u64,
    pub dead_total: u64,
    pub workers: u64,
    pub staged_bytes: u64,
    pub parked_bytes: u64,
    #[serde(default)]
    pub skipped_total: Map<String, Value>,
    pub unknown_priority_total: u64,
    #[serde(default)]
    pub unreadable_field_total: u64,
    pub priorities: Vec<PriorityStatus>,
    #[serde(default)]
    pub tenants: Vec<TenantStatus>,
    pub problems: Vec<Problem>,
    pub partitions: Vec<PartitionStatus>,
    /// The fields that have no name here.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct PriorityStatus {
    pub name: String,
    pub ready: u64,
    pub running: u64,
    pub blocked: u64,
    pub parked: u64,
    pub oldest_ready_age_seconds: Option<f64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct TenantStatus {
    pub name: String,
    pub waiting: u64,
    pub running: u64,
    pub parked: u64,
    pub oldest_wait_seconds: Option<f64>,
    pub held_back: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Problem {
    pub code: String,
    pub severity: String,
    pub since: Option<String>,
    pub topic: Option<String>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub message: String,
    pub remedy: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    pub committed: Option<i64>,
    pub end: Option<i64>,
}

impl Status {
    #[track_caller]
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|error| panic!("{error} in the status {json}"))
    }

    #[track_caller]
    pub fn queue(self, name: &str) -> QueueStatus {
        let queue = self.queues.into_iter().find(|queue| queue.name == name);
        queue.unwrap_or_else(|| panic!("the status has no queue {name}"))
    }
}

impl QueueStatus {
    pub fn problem(&self, code: &str) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.code == code)
    }

    #[track_caller]
    pub fn priority(&self, name: &str) -> &PriorityStatus {
        let priority = self.priorities.iter().find(|priority| priority.name == name);
        priority.unwrap_or_else(|| panic!("the status has no priority {name}"))
    }

    pub fn tenant(&self, name: &str) -> Option<&TenantStatus> {
        self.tenants.iter().find(|tenant| tenant.name == name)
    }

    /// Whether nothing is unread or unfinished.
    pub fn is_idle(&self) -> bool {
        self.unread == Some(0)
            && self.ready + self.running + self.blocked + self.parked + self.set_aside == 0
    }
}

impl Problem {
    /// Whether its topic, message or remedy contains `text`.
    pub fn mentions(&self, text: &str) -> bool {
        self.topic.iter().chain([&self.message, &self.remedy]).any(|part| part.contains(text))
    }
}
