//! One partition's part of the checkpoint, and the changes to it.
//!
//! A generation is a partition's life between two seeks, or re-creations of its topic.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Offset, Offsets, RetryState, UnfinishedOffsets};

/// The attempts, due time and hold of each unfinished message that has failed or was given up.
pub type Histories = BTreeMap<Offset, Arc<RetryState>>;

/// `None` for a message that has finished.
pub type HistoryChanges = BTreeMap<Offset, Option<Arc<RetryState>>>;

/// All that is needed to open a partition again as it was.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionCheckpoint {
    pub unfinished: UnfinishedOffsets,
    /// Under at-most-once, the unfinished messages that may have run.
    pub in_doubt: Offsets,
    pub histories: Arc<Histories>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionChange {
    /// The new values, except that `offsets` has those that enter or leave the set.
    pub unfinished: UnfinishedOffsets,
    /// The offsets that enter or leave the set.
    pub in_doubt: Offsets,
    pub histories: HistoryChanges,
}

/// What a commit's metadata alone says. Under at-most-once, all that it has passed may have run.
impl From<UnfinishedOffsets> for PartitionCheckpoint {
    fn from(unfinished: UnfinishedOffsets) -> Self {
        let mut in_doubt = unfinished.offsets.clone();
        in_doubt.remove_from(unfinished.committed_ahead);
        Self { unfinished, in_doubt, histories: Arc::default() }
    }
}

impl PartitionCheckpoint {
    /// The best state to be had from a checkpoint and from `other`, which may list finished offsets
    /// as unfinished and has no histories. Either may be the newer.
    pub fn newest(saved: Option<&Self>, other: &UnfinishedOffsets) -> Self {
        if let Some(saved) = saved.filter(|saved| saved.unfinished.recency() >= other.recency()) {
            let mut state = saved.clone();
            state.unfinished.keep_ahead_of(other);
            return state;
        }
        let mut unfinished = other.clone();
        let Some(saved) = saved.filter(|saved| saved.unfinished.generation == other.generation)
        else {
            return unfinished.into();
        };
        // What had finished before a restart may have had an earlier message of its key run again
        // since, so it is trusted only if there has been none.
        if other.version - saved.unfinished.version < UnfinishedOffsets::RESTART_STEP / 2 {
            unfinished.offsets = unfinished.offsets.intersection(&saved.unfinished.offsets);
        }
        unfinished.keep_ahead_of(&saved.unfinished);
        let mut histories = Histories::clone(&saved.histories);
        histories.retain(|&offset, _| unfinished.contains(offset));
        Self { histories: histories.into(), ..unfinished.into() }
    }

    /// Makes everything from `offset` on unread, because other records may be there now.
    pub fn truncate(&mut self, offset: Offset) {
        let unfinished = &mut self.unfinished;
        unfinished.offsets = Offsets::union([&unfinished.offsets, &Offsets::from_start(offset)]);
        unfinished.look_ahead = None;
        unfinished.committed_ahead = unfinished.committed_ahead.min(offset);
        unfinished.read_end.iter_mut().for_each(|end| end.offset = end.offset.min(offset));
        self.in_doubt.remove_from(offset);
        Arc::make_mut(&mut self.histories).split_off(&offset);
    }

    /// Whether the cursor that a partition gets from this state already says all of it.
    pub fn is_only_a_position(&self) -> bool {
        let unfinished = &self.unfinished;
        unfinished.range_count() == 1
            && unfinished.committed_ahead <= unfinished.position()
            && self.histories.is_empty()
    }

    pub fn change_since(&self, old: &Self) -> PartitionChange {
        let mut histories = HistoryChanges::new();
        if !Arc::ptr_eq(&self.histories, &old.histories) {
            let mut before = old.histories.iter().peekable();
            for (&offset, history) in self.histories.iter() {
                while let Some((&finished, _)) = before.next_if(|(other, _)| **other < offset) {
                    histories.insert(finished, None);
                }
                if before.next_if(|(other, _)| **other == offset).map(|of| of.1) != Some(history) {
                    histories.insert(offset, Some(history.clone()));
                }
            }
            histories.extend(before.map(|(&finished, _)| (finished, None)));
        }
        PartitionChange {
            unfinished: toggle(&self.unfinished, &old.unfinished),
            in_doubt: self.in_doubt.symmetric_difference(&old.in_doubt),
            histories,
        }
    }

    pub fn apply(&mut self, change: PartitionChange) {
        self.unfinished = toggle(&change.unfinished, &self.unfinished);
        self.in_doubt = self.in_doubt.symmetric_difference(&change.in_doubt);
        for (offset, history) in change.histories {
            let histories = Arc::make_mut(&mut self.histories);
            match history {
                Some(history) => histories.insert(offset, history),
                None => histories.remove(&offset),
            };
        }
    }
}

/// `new`, with its offsets replaced by their symmetric difference from those of `old`.
fn toggle(new: &UnfinishedOffsets, old: &UnfinishedOffsets) -> UnfinishedOffsets {
    new.with_offsets(new.offsets.symmetric_difference(&old.offsets))
}
