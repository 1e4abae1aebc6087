//! A request to move a queue's offsets, and its answer. Both pass through Redis, because only the
//! committer may change the group's offsets.

use offramp_core::{Offset, Partition, Scope, Timestamp, Token};
use serde::{Deserialize, Serialize};

use crate::stored::stored_as_json;

stored_as_json!(SeekRequest, "seek", version 1);
stored_as_json!(SeekAnswer, "answer to a seek", version 1);

/// Where a seek goes, in each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SeekTarget {
    Earliest,
    Latest,
    Offset(Offset),
    /// The first record at or after this time, or else the end.
    Time(#[serde(with = "crate::layout")] Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SeekRequest {
    #[serde(with = "crate::layout")]
    pub id: Token,
    #[serde(with = "crate::layout")]
    pub scope: Scope,
    pub target: SeekTarget,
    /// The requester stops waiting at this time, so the seek must not be carried out later.
    #[serde(with = "crate::layout")]
    pub expires: Timestamp,
}

/// What a seek does to one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    #[serde(with = "crate::layout")]
    pub partition: Partition,
    /// The commit position before, if there was one.
    pub from: Option<Offset>,
    pub to: Offset,
    /// How many offsets that may be unfinished are passed over.
    pub skipped: u64,
    /// How many offsets that may be finished are read again.
    pub repeated: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SeekAnswer {
    Moved(Vec<Move>),
    /// Why not, and what to do about it.
    Failed(String),
}
