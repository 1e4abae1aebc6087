//! Batches in the making.

use std::collections::BTreeMap;

use offramp_core::{
    Admitted, BatchId, Entry, Index, Labelling, Offset, Partition, PayloadId, Priority, Timestamp,
    Token,
};
use offramp_protocol::Record;
use offramp_store::new_token;

/// One partition's batches for the next call.
#[derive(Debug)]
pub(crate) struct Drafts {
    partition: Partition,
    opening: Token,
    batches: Vec<(Index, Vec<u8>)>,
    open: Vec<Open>,
    /// How large the last batch grew, as a guess for the next.
    last_size: (usize, usize),
}

/// A batch that can take more.
#[derive(Debug)]
struct Open {
    labelling: u64,
    cursor: Priority,
    /// Its position in `batches`.
    batch: usize,
    /// [`Admitted::range_end`] of its last record.
    range_end: Offset,
}

/// What was decided about a record.
pub(crate) struct Labelled<'a> {
    pub admitted: Admitted<'a>,
    /// See [`Entry::key`].
    pub key: u64,
    /// Or why it must not run.
    pub due: Result<Timestamp, String>,
}

impl Drafts {
    pub fn new(partition: Partition, opening: Token) -> Self {
        Self { partition, opening, batches: Vec::new(), open: Vec::new(), last_size: (0, 0) }
    }

    /// Adds a record to the batch of its cursor, and gives the stored bytes that this adds.
    /// A batch is closed when another such record would take it past `batch_bytes`.
    #[inline]
    pub fn add(
        &mut self,
        record: &Record<'_>,
        labelled: Labelled<'_>,
        now: Timestamp,
        batch_bytes: u64,
    ) -> u64 {
        let Labelled { admitted: Admitted { label, labelling, hash, range_end }, key, due } =
            labelled;
        let priority = label.priority;
        let cursor = if labelling.united { Priority(0) } else { priority };
        let mut added = Index::ENTRY_OVERHEAD;
        let found =
            self.open.iter().position(|open| (open.labelling, open.cursor) == (hash, cursor));
        let open = found.unwrap_or_else(|| {
            added += Index::BATCH_OVERHEAD;
            self.begin(labelling, hash, cursor, now)
        });
        let (index, payloads) = &mut self.batches[self.open[open].batch];
        let follows_finished =
            std::mem::replace(&mut self.open[open].range_end, range_end) != range_end;
        let (slot, bytes) = (index.next_slot(follows_finished), record.write(payloads));
        let due = due.unwrap_or_else(|why| {
            index.invalid.insert(slot, why);
            Timestamp(0)
        });
        if let Some(trace) = record.trace {
            index.traces.insert(slot, *trace);
        }
        index.entries.push(Entry { offset: record.position(), key, due, bytes, slot, priority });
        let is_full = payloads.len() as u64 + u64::from(bytes) > batch_bytes;
        if is_full || usize::from(index.next_slot(true)) >= Index::MAX_ENTRIES {
            self.last_size = (index.entries.len(), payloads.len());
            self.open.swap_remove(open);
        }
        added + u64::from(bytes)
    }

    pub fn take(&mut self) -> Vec<(Index, Vec<u8>)> {
        if self.batches.len() == self.open.len() {
            self.last_size = (0, 0);
        }
        self.open.clear();
        std::mem::take(&mut self.batches)
    }

    fn begin(
        &mut self,
        labelling: &Labelling,
        hash: u64,
        cursor: Priority,
        now: Timestamp,
    ) -> usize {
        let index = Index {
            id: PayloadId { batch: BatchId(new_token().0), edition: 0 },
            partition: self.partition.clone(),
            opening: self.opening,
            labelling: hash,
            levels: labelling.rules.levels.clone(),
            account: labelling.account(cursor.index(), &self.partition.topic).to_owned(),
            staged_at: now,
            entries: Vec::with_capacity(self.last_size.0),
            invalid: BTreeMap::new(),
            traces: BTreeMap::new(),
        };
        self.open.push(Open { labelling: hash, cursor, batch: self.batches.len(), range_end: 0 });
        self.batches.push((index, Vec::with_capacity(self.last_size.1.min(256 << 10))));
        self.open.len() - 1
    }
}
