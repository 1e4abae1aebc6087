//! The names of all of a queue's Redis keys. They share one hash tag, so a queue lives on one node
//! of a cluster.
//!
//! A batch is a group of one partition's records, and a cursor holds the offsets still to be read
//! into batches. A run is a list of ready messages, and a lane holds the runs of one priority. A
//! generation is a partition's life between two seeks.
//!
//! Each line gives the keys, their Redis types, what they hold and who writes them.
//!
//! - `batch:<id>.<revision>` (string). Payloads. Written by: ingestor; prioritizer copies and
//!   frees.
//! - `indexes`, `marks` (hash). By payload id: a batch's index, and its batch state. Written by:
//!   ingestor, prioritizer.
//! - `cursors` (hash). By partition: `c` cursors, `t` token, `g` generation, `o` epoch, `e` last
//!   event, `l` leader epoch. Written by: ingestor; committer opens.
//! - `usage` (hash). Stored bytes by partition and priority level. Written by: ingestor adds,
//!   prioritizer takes away.
//! - `inbox` (stream). Events for the prioritizer. Written by: everyone.
//! - `state` (hash). Token, summary, and what the claim script obeys. Written by: prioritizer.
//! - `lanes`, `runs` (sorted set, hash). Unclaimed runs. Written by: prioritizer; workers take.
//! - `sessions`, `claims` (hash). Workers' leases; `c` claims and `r` their reported bits. Written
//!   by: workers.
//! - `progress` (hash). By partition: what is unfinished. Written by: prioritizer.
//! - `unsettled` (hash). Handler calls that may still be running. Written by: prioritizer.
//! - `confirmed` (hash). By partition: the commit that Kafka has confirmed. Written by: committer.
//! - `traces` (list). Sampled messages that await their commit. Written by: prioritizer.
//! - `wake:workers`, `wake:committer`, `wake:commits`, `room` (list, stream). Signals to block on.
//!   Written by: scripts.
//! - `scales` (hash). By service: the wanted replicas. Written by: lag monitor.
//! - `pauses` (hash). Paused topics and partitions, and the boundary of a drain. Written by:
//!   operators.
//! - `seeks`, `seek:<id>` (list). Requests to the committer, and the answer to one. Written by:
//!   operators; committer.
//! - `reply:<id>` (list). The answer to an operator's command, for a minute. Written by:
//!   prioritizer.
//! - `origin`, `owner` (string, hash). The group and Kafka cluster that the state belongs to; its
//!   topics and `deployment`. Written by: committer.
//! - `trash` (set). Payloads left over from a restart. Written by: scripts.
//! - `processes`, `lease:<service>`, `notices` (hash, string, hash). Who runs, and what they found.
//!   Written by: everyone.

use std::fmt::Display;

use offramp_core::{Partition, Usage};

/// The keys that every script gets, in the order of `lua/prelude.lua`.
const COMMON: [&str; 17] = [
    "state",
    "cursors",
    "progress",
    "indexes",
    "marks",
    "usage",
    "sessions",
    "claims",
    "runs",
    "lanes",
    "inbox",
    "wake:workers",
    "wake:committer",
    "room",
    "trash",
    "origin",
    "owner",
];

#[derive(Debug)]
pub(crate) struct QueueKeys {
    base: String,
    pub common: [String; COMMON.len()],
}

macro_rules! named {
    ($($method:ident $name:literal,)*) => {$(
        pub fn $method(&self) -> String {
            format!("{}{}", self.base, $name)
        }
    )*};
}

impl QueueKeys {
    pub fn new(prefix: &str, queue: &str) -> Self {
        let base = format!("{prefix}:{{{queue}}}:");
        Self { common: COMMON.map(|name| format!("{base}{name}")), base }
    }

    named! {
        cursors "cursors",
        progress "progress",
        confirmed "confirmed",
        indexes "indexes",
        batch_states "marks",
        usage "usage",
        claims "claims",
        inbox "inbox",
        wake_workers "wake:workers",
        wake_committer "wake:committer",
        wake_commits "wake:commits",
        room "room",
        pauses "pauses",
        seeks "seeks",
        trash "trash",
        traces "traces",
        processes "processes",
        notices "notices",
        state "state",
        unsettled "unsettled",
        scales "scales",
    }

    pub fn payload(&self, id: impl Display) -> String {
        format!("{}batch:{id}", self.base)
    }

    pub fn reply(&self, command: impl Display) -> String {
        format!("{}reply:{command}", self.base)
    }

    pub fn seek_answer(&self, id: impl Display) -> String {
        format!("{}seek:{id}", self.base)
    }

    pub fn lease(&self, service: &str) -> String {
        format!("{}lease:{service}", self.base)
    }
}

/// The name of a field of `usage`: `s` (staged) or `p` (parked), the partition, a space and the
/// priority level.
pub(crate) fn usage_field(partition: &Partition, level: &str, parked: bool) -> String {
    format!("{}{partition} {level}", if parked { 'p' } else { 's' })
}

pub(crate) fn read_usage(fields: Vec<(String, String)>) -> Vec<Usage> {
    let read = |(field, bytes): (String, String)| {
        let (partition, level) = field.get(1..)?.split_once(' ')?;
        let (partition, parked) = (Partition::parse(partition)?, field.starts_with('p'));
        Some(Usage { partition, level: level.to_owned(), parked, bytes: bytes.parse().ok()? })
    };
    fields.into_iter().filter_map(read).collect()
}
