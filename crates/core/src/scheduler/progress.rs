//! Tells the committer what is unfinished in each partition, which is what it commits.
//!
//! Unfinished offsets are kept for each cursor. A cursor is how far the ingestor has read for one
//! priority, or for all of them together.

use std::collections::BTreeSet;
use std::time::Duration;

use super::commit_gate::CommitGate;
use super::message_state::MessageState;
use super::message_table::MessageHandle;
use super::partitions::PartitionHandle;
use super::view::MessageView;
use crate::{Offsets, Progress, Timestamp, Totals};

/// How many ranges of unfinished offsets a partition's progress keeps. A commit holds fewer.
const MAX_RANGES: usize = 1024;
const INTERVAL: Duration = Duration::from_millis(100);
/// Working out the progress visits every batch, so the interval grows by this for each.
const INTERVAL_PER_BATCH: Duration = Duration::from_micros(5);

/// Which partitions' progress is out of date, and when it is next written.
#[derive(Debug, Default)]
pub(super) struct ProgressSchedule {
    changed: BTreeSet<PartitionHandle>,
    written_at: Timestamp,
    next: Timestamp,
}

impl ProgressSchedule {
    pub fn note_changes(&mut self, partitions: impl IntoIterator<Item = PartitionHandle>) {
        self.changed.extend(partitions);
    }

    /// Makes every change due at once.
    pub fn hurry(&mut self) {
        self.next = Timestamp(0);
    }

    /// The partitions whose progress is to be written now. Those in `urgent` always are.
    pub fn take_due(
        &mut self,
        mut urgent: BTreeSet<PartitionHandle>,
        batch_count: u64,
        now: Timestamp,
    ) -> BTreeSet<PartitionHandle> {
        self.changed.retain(|partition| !urgent.contains(partition));
        // A clock that was set back must not stop the commits for that long.
        if (now >= self.next || now < self.written_at) && !self.changed.is_empty() {
            urgent.append(&mut self.changed);
            self.written_at = now;
            self.next = now + INTERVAL + INTERVAL_PER_BATCH * batch_count as u32;
        }
        urgent
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        (!self.changed.is_empty()).then_some(self.next)
    }
}

/// A partition's progress: what its ingestor has not staged, and what is staged and not finished.
pub(super) fn of_partition(
    partition: PartitionHandle,
    view: &MessageView<'_>,
    gate: Option<&CommitGate>,
    totals: &Totals,
) -> Progress {
    let (table, state) = (view.table, &view.table.partitions[partition]);
    let mut unfinished = state.position.unstaged.clone();
    unfinished.version += totals.done + totals.dead;
    let (confirmed_commit, requested) = gate.map_or((0, 0), |gate| gate.commits(partition));
    unfinished.committed_ahead = gate.map_or(0, |_| unfinished.committed_ahead.max(requested));

    let mut by_cursor: Vec<_> =
        unfinished.by_cursor.iter().map(|of| of.ranges().to_vec()).collect();
    let (mut firsts, mut held) = (Vec::new(), Vec::new());
    for handle in table.batches_of(partition) {
        let batch = table.batch(handle);
        let Some((first, _)) = batch.unfinished().next() else { continue };
        let message = |ordinal| MessageHandle { batch: handle, ordinal };
        firsts.push(message(first.ordinal));
        let failed = batch.retry_states.keys().copied().map(message);
        held.extend(failed.filter(|&message| table.state(message) == MessageState::Held));
        // Where each priority has a cursor, a batch holds one priority and belongs to its cursor.
        // A batch that was staged under other rules may hold records of any cursor.
        let has_own_cursor = batch.index.rules_hash == unfinished.rules_hash && by_cursor.len() > 1;
        for (cursor, ranges) in by_cursor.iter_mut().enumerate() {
            if !has_own_cursor || cursor == first.priority.index() {
                batch.add_unfinished_ranges(ranges);
            }
        }
    }
    let limit = MAX_RANGES / by_cursor.len().max(1);
    unfinished.by_cursor = by_cursor.into_iter().map(Offsets::from).collect();
    unfinished.by_cursor.iter_mut().for_each(|offsets| offsets.join_highest(limit));

    let offset = |message: &MessageHandle| table.entry(*message).offset;
    let holder = firsts.into_iter().find(|first| offset(first) == unfinished.position());
    Progress {
        partition: state.position.partition.clone(),
        holder: holder.map(|message| view.details_of(message)),
        held: held.len() as u64,
        first_held: held.into_iter().min_by_key(offset).map(|message| view.details_of(message)),
        newest_finished: state.newest_finished,
        confirmed_commit,
        unfinished,
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::NOW;
    use super::*;

    #[test]
    fn changes_wait_for_the_interval_unless_they_are_urgent() {
        let (mut schedule, partition) = (ProgressSchedule::default(), PartitionHandle::default());
        let mut is_due = |urgent: &[PartitionHandle], now| {
            schedule.note_changes([partition]);
            !schedule.take_due(urgent.iter().copied().collect(), 0, now).is_empty()
        };
        assert!(is_due(&[], NOW) && !is_due(&[], NOW + INTERVAL / 2));
        assert!(is_due(&[partition], NOW + INTERVAL / 2) && is_due(&[], NOW + INTERVAL));
    }
}
