//! At-most-once: a message may run only after Kafka's commit has passed it.
//!
//! The gate asks the committer to keep the commit about a second's work ahead of the workers.
//! Whatever lies below the commit and is not known to be finished may have run, so after a loss of
//! Redis it becomes a dead letter. The further ahead the commit is, the more such a loss costs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::message_state::MessageState::{AwaitingCommit, Blocked, Following, Published, Ready};
use super::message_table::{MessageHandle, MessageTable};
use super::partitions::PartitionHandle;
use crate::{Offset, Priority, Timestamp};

/// The fewest messages that a commit is asked to pass, if there are that many.
const SMALLEST_STEP: u64 = 32;
/// How much work the commit is ahead by.
const AHEAD: Duration = Duration::from_secs(1);

/// One partition's commit, and the messages that wait for it.
#[derive(Debug, Default)]
struct PartitionGate {
    /// Kafka has confirmed a commit of this offset.
    confirmed: Offset,
    /// The committer is asked to commit this offset.
    requested: Offset,
    /// A commit of this offset would pass every message that waits for nothing else.
    passes_all_runnable: Offset,
    /// By priority, in the order of their offsets. An operator may since have given one up.
    waiting: [VecDeque<(Offset, MessageHandle)>; Priority::LIMIT],
}

#[derive(Debug, Default)]
pub(super) struct CommitGate {
    partitions: BTreeMap<PartitionHandle, PartitionGate>,
    /// When the total of handled messages was last noted, and what it was then.
    noted: (Timestamp, u64),
    handled_last_second: u64,
    workers_idle: bool,
}

impl CommitGate {
    /// Makes a message wait if the commit has not passed it, and says whether it must wait.
    pub fn keeps_back(&mut self, table: &MessageTable, message: MessageHandle) -> bool {
        let (offset, tracked) = (table.entry(message).offset, table.get(message));
        if tracked.chain.is_none() {
            self.note_runnable(table, message);
        }
        let gate = self.partitions.entry(table.batch(message.batch).partition).or_default();
        if offset >= gate.confirmed {
            let waiting = &mut gate.waiting[tracked.priority.index()];
            waiting
                .insert(waiting.partition_point(|(other, _)| *other < offset), (offset, message));
        }
        offset >= gate.confirmed
    }

    /// Notes that no earlier message of its key is in this one's way.
    pub fn note_runnable(&mut self, table: &MessageTable, message: MessageHandle) {
        let gate = self.partitions.entry(table.batch(message.batch).partition).or_default();
        gate.passes_all_runnable = gate.passes_all_runnable.max(table.entry(message).offset + 1);
    }

    /// Notes that a worker with a free slot has found nothing to claim.
    pub fn note_idle_workers(&mut self) {
        self.workers_idle = true;
    }

    /// Forgets which messages wait, but not what is committed.
    pub fn forget_messages(&mut self) {
        self.partitions.values_mut().for_each(|gate| gate.waiting = Default::default());
    }

    /// Takes in a commit that Kafka has confirmed, and returns the messages that it has passed.
    pub fn confirm(
        &mut self,
        table: &MessageTable,
        partition: PartitionHandle,
        offset: Offset,
    ) -> Vec<MessageHandle> {
        let gate = self.partitions.entry(partition).or_default();
        gate.confirmed = gate.confirmed.max(offset);
        let passed = gate.waiting.iter_mut().flat_map(|waiting| {
            waiting.drain(..waiting.partition_point(|(other, _)| *other < offset))
        });
        let still_waits = |&(offset, message): &(Offset, MessageHandle)| {
            // The handle of a message that was given up may have gone to another message since.
            table.state_if_present(message) == Some(AwaitingCommit)
                && (table.batch(message.batch).partition, table.entry(message).offset)
                    == (partition, offset)
        };
        passed.filter(still_waits).map(|(_, message)| message).collect()
    }

    /// The offset that Kafka has confirmed, and the one that the committer is to commit.
    pub fn commits(&self, partition: PartitionHandle) -> (Offset, Offset) {
        let commits = |gate: &PartitionGate| (gate.confirmed, gate.requested.max(gate.confirmed));
        self.partitions.get(&partition).map_or((0, 0), commits)
    }

    /// Asks for a further commit for each priority that is running out of messages that may run.
    /// Returns the partitions whose request has changed.
    pub fn request_commits(
        &mut self,
        table: &MessageTable,
        handled_total: u64,
        now: Timestamp,
    ) -> BTreeSet<PartitionHandle> {
        let step = self.messages_per_second(handled_total, now).max(SMALLEST_STEP);
        let workers_idle = std::mem::take(&mut self.workers_idle);
        let mut changed = BTreeSet::new();
        for priority in (0..Priority::LIMIT as u8).map(Priority) {
            let passed = table.count(priority, &[Ready, Published, Following, Blocked]);
            let is_running_out = passed < step / 2;
            if table.count(priority, &[AwaitingCommit]) == 0 || !(workers_idle || is_running_out) {
                continue;
            }
            let has_waiting = |gate: &&PartitionGate| !gate.waiting[priority.index()].is_empty();
            let sharing = self.partitions.values().filter(has_waiting).count().max(1);
            let share = step.div_ceil(sharing as u64) as usize;
            for (&partition, gate) in &mut self.partitions {
                let waiting = &gate.waiting[priority.index()];
                let Some(&(last, _)) = waiting.get(share - 1).or(waiting.back()) else { continue };
                // An idle worker gains nothing from a commit that passes only more of a busy key.
                let reaches_work = is_running_out || gate.passes_all_runnable > gate.confirmed;
                if last >= gate.requested && reaches_work {
                    gate.requested = last + 1;
                    changed.insert(partition);
                }
            }
        }
        changed
    }

    fn messages_per_second(&mut self, handled_total: u64, now: Timestamp) -> u64 {
        let elapsed = now.since(self.noted.0);
        if elapsed >= AHEAD || now < self.noted.0 {
            self.handled_last_second = (handled_total - self.noted.1) / elapsed.as_secs().max(1);
            self.noted = (now, handled_total);
        }
        self.handled_last_second.max(handled_total - self.noted.1)
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{NOW, entry, table_of};
    use super::*;

    #[test]
    fn the_commit_is_asked_to_stay_a_second_of_work_ahead() {
        let (mut table, messages) = table_of(&Vec::from_iter((0..1_000).map(entry)));
        let (mut gate, partition) = (CommitGate::default(), PartitionHandle::default());
        for &message in &messages {
            assert!(gate.keeps_back(&table, message));
            table.set_state(message, AwaitingCommit);
        }
        assert_eq!(gate.request_commits(&table, 0, NOW), [partition].into());
        assert_eq!(gate.commits(partition), (0, 32));

        assert_eq!(gate.confirm(&table, partition, 32), messages[..32]);
        assert!(!gate.keeps_back(&table, messages[31]));
        gate.request_commits(&table, 200, NOW + AHEAD);
        assert_eq!(gate.commits(partition), (32, 232));
    }
}
