//! The partitions that the scheduler has heard of, and which batches belong to each.
//!
//! A partition gets a new epoch each time that the committer opens it, as after a seek or a loss of
//! Redis's state. Whatever was staged in an earlier epoch no longer counts.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;

use super::message_table::{BatchHandle, MessageHandle};
use super::restored::Restored;
use crate::{IngestPosition, Offset, Partition, Timestamp};

/// A short name for a partition. It is valid for as long as the scheduler lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PartitionHandle(u32);

#[derive(Debug)]
pub(super) struct PartitionState {
    /// What its ingestor has said last.
    pub position: IngestPosition,
    /// Its batches, by their first offset. Batches of different priorities may overlap.
    pub batches: BTreeSet<(Offset, BatchHandle)>,
    /// The `queued_at` of its newest batch.
    pub last_queued_at: Timestamp,
    /// The highest offset that is known to be finished, or -1.
    pub newest_finished: Offset,
    /// When a message last finished, or else when the scheduler heard of the partition.
    pub last_finish: Timestamp,
    /// The state that it was opened with, until its ingestor has passed all that this mentions.
    pub restored: Option<Restored>,
    /// The messages whose history has changed or ended since the last entry of the journal.
    pub changed_histories: Vec<(Offset, MessageHandle)>,
}

#[derive(Debug, Default)]
pub(super) struct Partitions {
    states: Vec<PartitionState>,
    handles: HashMap<Partition, PartitionHandle>,
}

impl Partitions {
    /// Takes in an ingestor's position. `None` if the position is from an earlier epoch of the
    /// partition, and so out of date. It cannot be from a later one, because opening a partition
    /// again makes the prioritizer start a new scheduler.
    pub fn update(&mut self, position: IngestPosition, now: Timestamp) -> Option<PartitionHandle> {
        if let Some(handle) = self.find(&position.partition) {
            let known = &mut self[handle].position;
            return (known.epoch == position.epoch).then(|| *known = position).and(Some(handle));
        }
        let handle = PartitionHandle(self.states.len() as u32);
        self.handles.insert(position.partition.clone(), handle);
        self.states.push(PartitionState {
            position,
            batches: BTreeSet::new(),
            last_queued_at: Timestamp(0),
            newest_finished: -1,
            last_finish: now,
            restored: None,
            changed_histories: Vec::new(),
        });
        Some(handle)
    }

    pub fn find(&self, partition: &Partition) -> Option<PartitionHandle> {
        self.handles.get(partition).copied()
    }

    pub fn handles(&self) -> impl Iterator<Item = PartitionHandle> + use<> {
        (0..self.states.len() as u32).map(PartitionHandle)
    }
}

impl Index<PartitionHandle> for Partitions {
    type Output = PartitionState;

    fn index(&self, handle: PartitionHandle) -> &PartitionState {
        &self.states[handle.0 as usize]
    }
}

impl IndexMut<PartitionHandle> for Partitions {
    fn index_mut(&mut self, handle: PartitionHandle) -> &mut PartitionState {
        &mut self.states[handle.0 as usize]
    }
}
