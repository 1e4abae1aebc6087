//! The operators' pauses, resumes and drains that still have an effect, in their order.
//!
//! Redis, the group's commits and the checkpoint each hold such a history, and any of them may lack
//! some changes. Merging them gives every change its effect. So a pause outlasts a loss of Redis, a
//! restored Redis cannot bring back one that was lifted, and one that is made before the committer
//! has restored the others does not replace them.

use std::collections::BTreeMap;

use crate::{DrainBoundary, Partition, Pauses, Scope, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PauseChange {
    Pause(Scope),
    /// Lifts the pauses within the scope and none that is wider. Resuming the whole queue also ends
    /// a drain.
    Resume(Scope),
    /// Lets only messages below the boundary run, or none at all with `paused`.
    Drain {
        boundary: DrainBoundary,
        paused: bool,
    },
}

impl PauseChange {
    /// Whether `earlier` makes no difference once this change has followed it.
    fn replaces(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Resume(scope), Self::Pause(other) | Self::Resume(other)) => {
                scope.contains(other)
            }
            (Self::Resume(scope), Self::Drain { .. }) => scope.is_whole(),
            (Self::Pause(scope), Self::Pause(other)) => scope == other,
            (Self::Drain { .. }, Self::Drain { .. }) => true,
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PauseHistory {
    pub changes: BTreeMap<Timestamp, PauseChange>,
}

impl PauseHistory {
    /// Adds a change after all the others, even if the clock was set back.
    pub fn record(&mut self, change: PauseChange, now: Timestamp) {
        let time = now.max(Timestamp(self.newest().0 + 1));
        self.merge(&Self { changes: [(time, change)].into() });
    }

    pub fn merge(&mut self, other: &Self) {
        for (time, change) in &other.changes {
            let is_replaced = self.changes.range(time..).any(|(_, later)| later.replaces(change));
            match (self.changes.get_mut(time), change) {
                // Each partition's commit holds only its own part of a drain's boundary.
                (
                    Some(PauseChange::Drain { boundary, .. }),
                    PauseChange::Drain { boundary: part, .. },
                ) => boundary.extend(part.clone()),
                (Some(_), _) => {}
                (None, _) if is_replaced => {}
                (None, _) => {
                    self.changes.retain(|then, earlier| then > time || !change.replaces(earlier));
                    self.changes.insert(*time, change.clone());
                }
            }
        }
    }

    /// The time of the last change, or zero.
    pub fn newest(&self) -> Timestamp {
        self.changes.keys().next_back().copied().unwrap_or_default()
    }

    /// Whether the whole queue is paused, and which of its parts are.
    pub fn current(&self) -> (bool, Pauses) {
        let (mut is_paused, mut pauses) = (false, Pauses::default());
        for change in self.changes.values() {
            match change {
                PauseChange::Pause(scope) if scope.is_whole() => is_paused = true,
                PauseChange::Pause(scope) => pauses.scopes.push(scope.clone()),
                PauseChange::Drain { boundary, paused } => {
                    (is_paused, pauses.boundary) = (*paused, Some(boundary.clone()));
                }
                // What it lifts has been removed from the history.
                PauseChange::Resume(_) => {}
            }
        }
        pauses.scopes.sort();
        (is_paused, pauses)
    }

    /// The changes that concern one partition, which are few enough for its commit.
    pub fn of_partition(&self, partition: &Partition) -> Self {
        let part = |(&time, change): (&Timestamp, &PauseChange)| match change {
            PauseChange::Pause(scope) | PauseChange::Resume(scope) => {
                scope.covers(partition).then(|| (time, change.clone()))
            }
            &PauseChange::Drain { ref boundary, paused } => {
                let own = boundary.get(partition).map(|&edge| (partition.clone(), edge));
                Some((time, PauseChange::Drain { boundary: own.into_iter().collect(), paused }))
            }
        };
        Self { changes: self.changes.iter().filter_map(part).collect() }
    }
}
