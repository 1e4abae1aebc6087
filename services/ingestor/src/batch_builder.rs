//! Collects a partition's records into batches. A batch is the unit in which records are stored in
//! Redis: one value with their payloads, and an index from which the prioritizer schedules them.
//! Each cursor (the read position of one priority) fills batches of its own.

use std::collections::BTreeMap;

use offramp_core::{
    Admitted, BatchId, BatchIndex, CursorRules, IndexEntry, Invalid, Offset, Partition, PayloadId,
    Priority, Timestamp, Token,
};
use offramp_protocol::Record;
use offramp_store::new_token;

/// Builds one partition's batches for the next call to Redis.
#[derive(Debug)]
pub(crate) struct BatchBuilder {
    partition: Partition,
    epoch: Token,
    batches: Vec<(BatchIndex, Vec<u8>)>,
    open: Vec<OpenBatch>,
    /// The entries and bytes of the last full batch, used to size the buffers of the next.
    last_size: (usize, usize),
}

/// A batch that can take more records.
#[derive(Debug)]
struct OpenBatch {
    rules_hash: u64,
    cursor: Priority,
    /// The batch's index in `BatchBuilder::batches`.
    batch: usize,
    /// [`Admitted::range_end`] of the batch's last record.
    range_end: Offset,
}

/// The priority, key hash and due time that were worked out for a record.
pub(crate) struct RecordLabels<'a> {
    pub admitted: Admitted<'a>,
    /// See [`IndexEntry::key`].
    pub key: u64,
    /// When the record may first run, or why it must not run at all.
    pub due: Result<Timestamp, Invalid>,
}

impl BatchBuilder {
    pub fn new(partition: Partition, epoch: Token) -> Self {
        Self { partition, epoch, batches: Vec::new(), open: Vec::new(), last_size: (0, 0) }
    }

    /// Adds a record to the batch of its cursor, and returns how many stored bytes this adds. A
    /// batch is closed when another record of the same size would take it past `batch_bytes`.
    #[inline]
    pub fn add(
        &mut self,
        record: &Record<'_>,
        labels: RecordLabels<'_>,
        now: Timestamp,
        batch_bytes: u64,
    ) -> u64 {
        let RecordLabels { admitted: Admitted { label, cursor_rules, hash, range_end }, key, due } =
            labels;
        let priority = label.priority;
        let cursor = if cursor_rules.single_cursor { Priority(0) } else { priority };
        let mut added = BatchIndex::ENTRY_OVERHEAD;
        let found =
            self.open.iter().position(|open| (open.rules_hash, open.cursor) == (hash, cursor));
        let open = found.unwrap_or_else(|| {
            added += BatchIndex::BATCH_OVERHEAD;
            self.begin(cursor_rules, hash, cursor, now)
        });
        let (index, payloads) = &mut self.batches[self.open[open].batch];
        let follows_finished =
            std::mem::replace(&mut self.open[open].range_end, range_end) != range_end;
        let (ordinal, bytes) = (index.next_ordinal(follows_finished), record.write(payloads));
        let due = due.unwrap_or_else(|why| {
            index.invalid.insert(ordinal, why);
            Timestamp(0)
        });
        if let Some(trace) = record.trace {
            index.traces.insert(ordinal, *trace);
        }
        index.entries.push(IndexEntry {
            offset: record.position(),
            key,
            due,
            bytes,
            ordinal,
            priority,
        });
        let is_full = payloads.len() as u64 + u64::from(bytes) > batch_bytes;
        if is_full || usize::from(index.next_ordinal(true)) >= BatchIndex::MAX_ENTRIES {
            self.last_size = (index.entries.len(), payloads.len());
            self.open.swap_remove(open);
        }
        added + u64::from(bytes)
    }

    pub fn take(&mut self) -> Vec<(BatchIndex, Vec<u8>)> {
        if self.batches.len() == self.open.len() {
            self.last_size = (0, 0);
        }
        self.open.clear();
        std::mem::take(&mut self.batches)
    }

    fn begin(
        &mut self,
        cursor_rules: &CursorRules,
        hash: u64,
        cursor: Priority,
        now: Timestamp,
    ) -> usize {
        let index = BatchIndex {
            id: PayloadId { batch: BatchId(new_token().0), revision: 0 },
            partition: self.partition.clone(),
            epoch: self.epoch,
            rules_hash: hash,
            levels: cursor_rules.rules.levels.clone(),
            account: cursor_rules.account(cursor.index(), &self.partition.topic).to_owned(),
            staged_at: now,
            entries: Vec::with_capacity(self.last_size.0),
            invalid: BTreeMap::new(),
            traces: BTreeMap::new(),
        };
        self.open.push(OpenBatch {
            rules_hash: hash,
            cursor,
            batch: self.batches.len(),
            range_end: 0,
        });
        self.batches.push((index, Vec::with_capacity(self.last_size.1.min(256 << 10))));
        self.open.len() - 1
    }
}
