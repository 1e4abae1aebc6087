//! Remembers which messages have a copy in the parked topic. There may be millions, so it keeps
//! ranges of offsets.
//!
//! A generation is a partition's life between two seeks, or re-creations of its topic.

use std::collections::BTreeMap;

use offramp_core::{Offset, Offsets, Partition, TopicId, UnfinishedOffsets};
use offramp_protocol::ParkedCopy;

/// Adding to the ranges visits them all, so this many changes are collected first.
const MAX_PENDING: usize = 65_536;

/// The generation and the topic that a copy was made in.
type Source = (u32, TopicId);

#[derive(Default)]
pub(crate) struct KnownCopies {
    partitions: BTreeMap<Partition, PartitionCopies>,
}

#[derive(Default)]
struct PartitionCopies {
    /// The offsets that have a copy, and those that need none any more. The latter also has the
    /// markers that a copy accounts for, and records that cannot be copied.
    by_source: BTreeMap<Source, (Offsets, Offsets)>,
    /// New copies with the first offset that each accounts for, and `None` for tombstones.
    pending: BTreeMap<Offset, Option<(Source, Offset)>>,
}

impl KnownCopies {
    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    /// Notes a copy, or with `None` its tombstone.
    pub fn note(&mut self, partition: Partition, offset: Offset, copy: Option<&ParkedCopy>) {
        let copies = self.partitions.entry(partition).or_default();
        let copy = copy.map(|of| ((of.generation, of.topic_id), of.message.covers_from));
        copies.pending.insert(offset, copy);
        if copies.pending.len() >= MAX_PENDING {
            copies.apply_pending();
        }
    }

    /// Notes records that have been compacted or are too large, so that they are not looked for again.
    pub fn note_uncopyable(
        &mut self,
        partition: &Partition,
        state: &UnfinishedOffsets,
        offsets: &Offsets,
    ) {
        let copies = self.partitions.entry(partition.clone()).or_default();
        let (_, covered) = copies.by_source.entry((state.generation, state.topic_id)).or_default();
        *covered = Offsets::union([&*covered, offsets]);
    }

    /// The unfinished offsets that no valid copy accounts for.
    pub fn uncovered(
        &mut self,
        partition: &Partition,
        state: &UnfinishedOffsets,
        log_start: Offset,
    ) -> Offsets {
        let mut uncovered = state.offsets.clone();
        let Some(copies) = self.partitions.get_mut(partition) else { return uncovered };
        copies.apply_pending();
        for (&(generation, _), (_, covered)) in &copies.by_source {
            let mut valid = covered.clone();
            // Since a copy of an earlier generation was made, its record may have been replaced.
            if generation != state.generation {
                valid.remove_from(log_start);
            }
            uncovered = uncovered.difference(&valid);
        }
        uncovered
    }

    /// The copies whose messages have finished. `needed` gives the offsets of a partition at which a
    /// copy from a topic of this id is still needed, or `None` if that is not known.
    pub fn finished<'a>(
        &mut self,
        needed: impl Fn(&Partition, TopicId) -> Option<&'a Offsets>,
    ) -> Vec<(Partition, Offsets)> {
        let mut finished = Vec::new();
        self.partitions.retain(|partition, copies| {
            copies.apply_pending();
            copies.by_source.retain(|&(_, topic_id), (offsets, covered)| {
                if let Some(needed) = needed(partition, topic_id) {
                    finished.push((partition.clone(), offsets.difference(needed)));
                    *covered = covered.intersection(needed);
                }
                offsets.first().or(covered.first()).is_some()
            });
            !copies.by_source.is_empty()
        });
        finished
    }
}

impl PartitionCopies {
    fn apply_pending(&mut self) {
        if self.pending.is_empty() {
            return;
        }
        let pending = std::mem::take(&mut self.pending);
        let replaced = Offsets::from_iter(pending.keys().map(|&at| at..at + 1));
        pending
            .values()
            .flatten()
            .for_each(|(source, _)| _ = self.by_source.entry(*source).or_default());
        for (source, (offsets, covered)) in &mut self.by_source {
            let new = pending
                .iter()
                .filter_map(|(&at, copy)| Some((copy.filter(|of| of.0 == *source)?.1, at)));
            let (added, now_covered) = (
                new.clone().map(|(_, at)| at..at + 1).collect(),
                new.map(|(from, at)| from..at + 1).collect(),
            );
            *offsets = Offsets::union([&offsets.difference(&replaced), &added]);
            *covered = Offsets::union([&covered.difference(&replaced), &now_covered]);
        }
    }
}
