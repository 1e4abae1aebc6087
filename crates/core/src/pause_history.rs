//! The operators' pauses, resumes and drains that still have an effect, in their order.
//!
//! Redis, the group's commits and the checkpoint each hold such a history, and any of them may lack
//! some changes. Merging them gives every change its effect. So a pause outlasts a loss of Redis, a
//! restored Redis cannot bring back one that was lifted, and one that is made before the committer
//! has restored the others does not replace them.

use std::collections::{BTreeMap, BTreeSet};

use crate::{DrainBoundary, Partition, Pauses, Scope, Timestamp};

/// From this many on, the resumes of single tenants are combined into one change.
const MAX_TENANT_RESUMES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PauseChange {
    Pause(Scope),
    /// Lifts the pauses within the scope and none that is wider. Resuming the whole queue also ends
    /// a drain, and lifts the pauses of tenants.
    Resume(Scope),
    /// Lets only messages below the boundary run, or none at all with `paused`.
    Drain {
        boundary: DrainBoundary,
        paused: bool,
    },
    PauseTenant(String),
    ResumeTenant(String),
    /// Lifts the earlier pauses of all other tenants. It takes the place of the last
    /// `ResumeTenant` that it stands for; see [`PauseHistory::combine_resumes`].
    ResumeTenantsExcept(BTreeSet<String>),
}

impl PauseChange {
    fn concerns_tenants(&self) -> bool {
        matches!(self, Self::PauseTenant(_) | Self::ResumeTenant(_) | Self::ResumeTenantsExcept(_))
    }

    /// Whether `earlier` makes no difference once this change has followed it.
    fn replaces(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Resume(scope), Self::Pause(other) | Self::Resume(other)) => {
                scope.contains(other)
            }
            (Self::Resume(scope), _) => scope.is_whole(),
            (Self::Pause(scope), Self::Pause(other)) => scope == other,
            (Self::Drain { .. }, Self::Drain { .. }) => true,
            (
                Self::PauseTenant(name) | Self::ResumeTenant(name),
                Self::PauseTenant(other) | Self::ResumeTenant(other),
            ) => name == other,
            (Self::ResumeTenantsExcept(kept), Self::PauseTenant(name)) => !kept.contains(name),
            (Self::ResumeTenantsExcept(_), _) => earlier.concerns_tenants(),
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
            match (self.changes.get_mut(time), change) {
                // Each partition's commit holds only its own part of a drain's boundary.
                (
                    Some(PauseChange::Drain { boundary, .. }),
                    PauseChange::Drain { boundary: part, .. },
                ) => boundary.extend(part.clone()),
                (None, _)
                | (Some(PauseChange::ResumeTenant(_)), PauseChange::ResumeTenantsExcept(_)) => {
                    self.insert(*time, change);
                }
                (Some(_), _) => {}
            }
        }
    }

    /// Keeps the history from growing with each tenant that was ever resumed. A resume cannot just
    /// be dropped, since an older copy of the history would bring its pause back.
    ///
    /// The history must have every change up to `complete_until`, or this would lift the pauses
    /// that it lacks.
    pub fn combine_resumes(&mut self, complete_until: Timestamp) {
        let resumes = self.changes.range(..=complete_until);
        let resumes = resumes.filter(|(_, change)| matches!(change, PauseChange::ResumeTenant(_)));
        let Some((&last, _)) = resumes.skip(MAX_TENANT_RESUMES - 1).last() else { return };
        let paused = self.changes.range(..last).filter_map(|(_, change)| match change {
            PauseChange::PauseTenant(name) => Some(name.clone()),
            _ => None,
        });
        self.insert(last, &PauseChange::ResumeTenantsExcept(paused.collect()));
    }

    fn insert(&mut self, time: Timestamp, change: &PauseChange) {
        if !self.changes.range(time..).any(|(_, later)| later.replaces(change)) {
            self.changes.retain(|then, earlier| *then > time || !change.replaces(earlier));
            self.changes.insert(time, change.clone());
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
                PauseChange::PauseTenant(name) => drop(pauses.tenants.insert(name.clone())),
                // What these lift has been removed from the history.
                PauseChange::Resume(_)
                | PauseChange::ResumeTenant(_)
                | PauseChange::ResumeTenantsExcept(_) => {}
            }
        }
        pauses.scopes.sort();
        (is_paused, pauses)
    }

    /// The changes that concern tenants, and the others.
    pub fn split_off_tenants(&self) -> (Self, Self) {
        let (tenants, others) =
            self.changes.clone().into_iter().partition(|(_, change)| change.concerns_tenants());
        (Self { changes: tenants }, Self { changes: others })
    }

    /// The changes that concern one partition, for its commit.
    pub fn of_partition(&self, partition: &Partition) -> Self {
        let part = |(&time, change): (&Timestamp, &PauseChange)| match change {
            PauseChange::Pause(scope) | PauseChange::Resume(scope) => {
                scope.covers(partition).then(|| (time, change.clone()))
            }
            &PauseChange::Drain { ref boundary, paused } => {
                let own = boundary.get(partition).map(|&edge| (partition.clone(), edge));
                Some((time, PauseChange::Drain { boundary: own.into_iter().collect(), paused }))
            }
            PauseChange::PauseTenant(_)
            | PauseChange::ResumeTenant(_)
            | PauseChange::ResumeTenantsExcept(_) => Some((time, change.clone())),
        };
        Self { changes: self.changes.iter().filter_map(part).collect() }
    }
}
