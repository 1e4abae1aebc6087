//! The partitions that the scheduler has heard of, and which batches and index belong to each.
//!
//! A partition gets a new epoch each time that the committer opens it, as after a seek or a loss of
//! Redis's state. Whatever was staged in an earlier epoch no longer counts.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;

use super::index::PartitionIndex;
use super::message_table::BatchHandle;
use super::restored::Restored;
use super::tenants::Tenants;
use crate::{
    Decisions, IngestPosition, Offset, Offsets, Order, Partition, PriorityRules, RetryState,
    Timestamp, Usage, UsageKind,
};

/// A short name for a partition. It is valid for as long as the scheduler lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PartitionHandle(u32);

#[derive(Debug)]
pub(super) struct PartitionState {
    /// What its ingestor has said last.
    pub position: IngestPosition,
    /// Its batches, by their first offset. Those that sweeps have fetched may overlap others.
    pub batches: BTreeSet<(Offset, BatchHandle)>,
    /// Its messages that are set aside. Add or remove them through [`Partitions::index_mut`].
    pub index: PartitionIndex,
    /// Kafka has deleted the records at these offsets before the committer had copied them all, so
    /// their staged messages are never set aside.
    pub only_in_redis: Offsets,
    /// The `queued_at` of its newest batch.
    pub last_queued_at: Timestamp,
    /// The highest offset that is known to be finished, or -1.
    pub newest_finished: Offset,
    /// When a message last finished, or else when the scheduler heard of the partition.
    pub last_finish: Timestamp,
    /// The state that it was opened with, until its ingestor has passed all that this mentions.
    pub restored: Option<Restored>,
    /// The histories that have changed or ended since the last entry of the journal.
    pub changed_histories: Vec<(Offset, Option<Arc<RetryState>>)>,
}

#[derive(Debug, Default)]
pub(super) struct Partitions {
    states: Vec<PartitionState>,
    handles: HashMap<Partition, PartitionHandle>,
    /// Those whose index has entries, or has just lost its last.
    indexed: BTreeSet<PartitionHandle>,
    /// What all indexes count for against `max_index`.
    pub index_bytes: u64,
}

impl Partitions {
    /// Takes in an ingestor's position. `None` if the position is from an earlier epoch of the
    /// partition, and so out of date. It cannot be from a later one, because opening a partition
    /// again makes the prioritizer start a new scheduler.
    pub fn update(
        &mut self,
        position: IngestPosition,
        (order, has_tenants): (Order, bool),
        now: Timestamp,
    ) -> Option<PartitionHandle> {
        if let Some(handle) = self.find(&position.partition) {
            let known = &mut self[handle].position;
            return (known.epoch == position.epoch).then(|| *known = position).and(Some(handle));
        }
        let handle = PartitionHandle(self.states.len() as u32);
        self.handles.insert(position.partition.clone(), handle);
        self.states.push(PartitionState {
            position,
            batches: BTreeSet::new(),
            index: PartitionIndex::new(order, has_tenants),
            only_in_redis: Offsets::default(),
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

    pub fn has_index(&self) -> bool {
        !self.indexed.is_empty()
    }

    pub fn indexed(&self) -> impl Iterator<Item = PartitionHandle> {
        self.indexed.iter().copied()
    }

    #[inline]
    pub fn index_mut(&mut self, partition: PartitionHandle) -> &mut PartitionIndex {
        self.indexed.insert(partition);
        &mut self.states[partition.0 as usize].index
    }

    /// Adds the pages that have changed to the decisions, and returns their partitions.
    pub fn store_indexes(
        &mut self,
        (rules, tenants): (&PriorityRules, &Tenants),
        decisions: &mut Decisions,
    ) -> Vec<PartitionHandle> {
        let mut changed = Vec::new();
        self.indexed.retain(|&partition| {
            let PartitionState { position, index, .. } = &mut self.states[partition.0 as usize];
            let before = decisions.pages.len();
            let bytes =
                index.store_changes((position, &rules.levels, tenants), &mut decisions.pages);
            changed.extend((decisions.pages.len() > before).then_some(partition));
            if bytes != 0 {
                self.index_bytes = self.index_bytes.saturating_add_signed(bytes);
                decisions.usage.push(Usage::of_index(&position.partition, UsageKind::Index, bytes));
            }
            !index.is_settled()
        });
        changed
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
