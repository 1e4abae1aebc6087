//! Writes the journal, which tells the committer how each partition's exact state has changed.

use std::sync::Arc;

use foldhash::HashMap;

use super::message_table::{MessageHandle, MessageTable};
use super::partitions::PartitionHandle;
use crate::{HistoryChanges, JournalEntry, Offset, PartitionCheckpoint, Token};

/// Each partition's last entry, and the state that it led to. Those states have no histories, since
/// the table notes which of them change.
#[derive(Debug, Default)]
pub(super) struct Journal(HashMap<PartitionHandle, (Token, PartitionCheckpoint)>);

impl Journal {
    /// Makes each partition's next entry hold its whole state.
    pub fn restart(&mut self) {
        self.0.clear();
    }

    /// `state` is the partition's, without histories. `dropped` has the offsets of the restored
    /// histories that it has dropped since the last entry.
    pub fn entry(
        &mut self,
        table: &mut MessageTable,
        (partition, state): (PartitionHandle, PartitionCheckpoint),
        dropped: Vec<Offset>,
        id: Token,
    ) -> JournalEntry {
        let changed = std::mem::take(&mut table.partitions[partition].changed_histories);
        let name = &table.partitions[partition].position.partition;
        let (follows, before) = self.0.remove(&partition).unzip();
        let mut change = state.change_since(&before.unwrap_or_default());
        if follows.is_none() {
            change.histories = all_histories(table, partition);
        } else {
            change.histories.extend(changed);
            for offset in dropped {
                let staged = || table.retry_state(table.find_offset(name, offset)?);
                let history = table.partitions[partition].index.history(offset).or_else(staged);
                change.histories.insert(offset, history.cloned().map(Arc::new));
            }
        }
        self.0.insert(partition, (id, state));
        JournalEntry { partition: name.clone(), id, follows, change }
    }
}

fn all_histories(table: &MessageTable, partition: PartitionHandle) -> HistoryChanges {
    let restored = table.partitions[partition].restored.iter().flat_map(|of| of.histories.clone());
    let staged = table.batches_of(partition).flat_map(|batch| {
        table.batch(batch).retry_states.iter().map(move |(&ordinal, history)| {
            (table.entry(MessageHandle { batch, ordinal }).offset, Arc::new(history.clone()))
        })
    });
    let set_aside = table.partitions[partition].index.histories();
    let set_aside = set_aside.map(|(offset, history)| (offset, Arc::new(history.clone())));
    restored
        .chain(staged)
        .chain(set_aside)
        .map(|(offset, history)| (offset, Some(history)))
        .collect()
}
