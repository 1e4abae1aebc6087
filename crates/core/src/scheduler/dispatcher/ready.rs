//! The ready messages of one priority that are not published yet, oldest first.

use std::collections::BTreeMap;

use super::super::message_table::{BatchHandle, MessageHandle, MessageTable};
use crate::Offset;

/// Messages are kept by batch, so that the set does its sorting once for a thousand of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct BatchGroup {
    /// The batch's `queued_at`, or a moment earlier for messages that have come back.
    age_rank: u64,
    first_offset: Offset,
    batch: BatchHandle,
}

/// A message stays in the set when it stops being ready, so whoever takes one must check it.
#[derive(Debug, Default)]
pub(super) struct ReadySet {
    groups: BTreeMap<BatchGroup, Vec<u16>>,
}

impl ReadySet {
    #[inline]
    pub fn insert(&mut self, table: &MessageTable, message: MessageHandle) {
        let (first_offset, batch) = (table.batch(message.batch).first_offset, message.batch);
        let group = BatchGroup { age_rank: age_rank(table, message), first_offset, batch };
        match self.groups.last_entry() {
            Some(mut last) if *last.key() == group => last.get_mut().push(message.ordinal),
            _ => self.groups.entry(group).or_default().push(message.ordinal),
        }
    }

    /// The rank of the oldest message.
    pub fn first_rank(&self) -> Option<u64> {
        self.groups.keys().next().map(|group| group.age_rank)
    }

    /// Offers the messages in order, each with its rank. It stops at the first one that `take`
    /// declines, and that one stays in the set.
    pub fn take_while(&mut self, mut take: impl FnMut(u64, MessageHandle) -> bool) {
        while let Some(mut oldest) = self.groups.first_entry() {
            let (BatchGroup { age_rank, batch, .. }, ordinals) = (*oldest.key(), oldest.get_mut());
            ordinals.sort_unstable();
            let is_declined = |&ordinal: &u16| !take(age_rank, MessageHandle { batch, ordinal });
            match ordinals.iter().position(is_declined) {
                Some(taken) => return drop(ordinals.drain(..taken)),
                None => oldest.remove(),
            };
        }
    }
}

/// Lower ranks run first. What has come back from the workers goes before the rest of its batch.
#[inline]
pub(super) fn age_rank(table: &MessageTable, message: MessageHandle) -> u64 {
    let batch = table.batch(message.batch);
    batch.queued_at.0.saturating_sub(u64::from(batch.has_returns))
}
