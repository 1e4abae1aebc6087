//! The stored form of a queue's pauses, which Redis has in the field `history` of the hash `pauses`.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{DrainBoundary, PauseChange, PauseHistory, Scope, Timestamp};

use crate::layout::{enum_layout, struct_layout};
use crate::stored::stored_as_postcard;
use crate::{Error, Stored};

stored_as_postcard!(PauseHistory, "history of pauses", version 1);
struct_layout!(PauseHistory as PauseHistoryV1 { changes: BTreeMap<Timestamp, PauseChange> });
enum_layout!(PauseChange as PauseChangeV1 {
    Pause(scope: Scope),
    Resume(scope: Scope),
    Drain { boundary: DrainBoundary, paused: bool },
    PauseTenant(name: String),
    ResumeTenant(name: String),
    ResumeTenantsExcept(names: BTreeSet<String>),
});

/// Reads the hash `pauses`, given whether the claiming script takes the whole queue to be paused.
pub fn decode_pauses(
    fields: &BTreeMap<String, Vec<u8>>,
    paused: bool,
) -> Result<PauseHistory, Error> {
    if let Some(history) = fields.get("history") {
        return PauseHistory::decode(history);
    }
    // Version 0.1.0 stored no history. It has the field `boundary` during a drain, and a field
    // `topic/partition` for each paused part, with `*` for every topic or every partition. These
    // count as older than any other change.
    let mut changes = Vec::from_iter(paused.then(|| PauseChange::Pause(Scope::default())));
    for (field, value) in fields {
        if field == "boundary" {
            changes.push(PauseChange::Drain { boundary: DrainBoundary::decode(value)?, paused });
        } else if let Some((topic, partition)) = field.rsplit_once('/') {
            let topic = (topic != "*").then(|| topic.to_owned());
            changes.push(PauseChange::Pause(Scope { topic, partition: partition.parse().ok() }));
        }
    }
    Ok(PauseHistory { changes: (1..).map(Timestamp).zip(changes).collect() })
}
