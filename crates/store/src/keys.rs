//! Every key of a queue. They share one hash tag, so a queue lives on one node of a cluster.
//!
//! | Key | Type | Holds | Written by |
//! |---|---|---|---|
//! | `batch:<id>.<edition>` | string | Payloads | ingestor; prioritizer copies and frees |
//! | `indexes`, `marks` | hash | By payload id: what a batch is, and what became of it | the same |
//! | `cursors` | hash | By partition: `c` cursors, `t` token, `g` generation, `o` epoch, `e` last event, `l` leader epoch | ingestor; committer opens |
//! | `usage` | hash | Stored bytes by partition and account | ingestor adds, prioritizer takes away |
//! | `inbox` | stream | Events for the prioritizer | everyone |
//! | `state` | hash | Token, summary, and what the claim script obeys | prioritizer |
//! | `lanes`, `runs` | sorted set, hash | Unclaimed runs | prioritizer; workers take |
//! | `sessions`, `claims` | hash | Workers' leases; `c` claims and `r` their reported bits | workers |
//! | `progress` | hash | By partition: what is unfinished | prioritizer |
//! | `unsettled` | hash | Calls whose end is unknown | prioritizer |
//! | `confirmed` | hash | By partition: the commit that Kafka has confirmed | committer |
//! | `traces` | list | Sampled messages that await their commit | prioritizer |
//! | `wake:workers`, `wake:committer`, `wake:commits`, `room` | list, stream | Signals to block on | scripts |
//! | `scales` | hash | By service: the wanted replicas | lag monitor |
//! | `pauses` | hash | Paused topics and partitions, and the boundary of a drain | operators |
//! | `seeks`, `seek:<id>` | list | Requests to the committer, and the answer to one | operators; committer |
//! | `reply:<id>` | list | The answer to an operator's command, for a minute | prioritizer |
//! | `origin`, `owner` | string, hash | The group and Kafka cluster that the state belongs to; its topics and `deployment` | committer |
//! | `trash` | set | Payloads left over from a restart | scripts |
//! | `processes`, `lease:<service>`, `notices` | hash, string, hash | Who runs, and what they found | everyone |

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
pub(crate) struct Keys {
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

impl Keys {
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

/// A field of `usage`: `s` or `p`, the partition, a space and the level.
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
