//! The record that each running service keeps in Redis about itself, for `offramp status`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Problem;
use crate::stored::stored_as_json;

stored_as_json!(ProcessRecord, "process record", version 1);

/// One copy of one service, for one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessRecord {
    pub service: String,
    /// Its host and process id.
    pub name: String,
    /// It holds the service's lease, or the service needs none.
    pub active: bool,
    /// The settings that all processes of a queue should agree on.
    pub settings: BTreeMap<String, String>,
    /// For a worker, its `concurrency`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<u64>,
    /// For a worker whose handler takes batches, the most messages of one call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_size: Option<u64>,
    /// The problems that the process has now. They disappear when it ends.
    pub problems: Vec<Problem>,
}
