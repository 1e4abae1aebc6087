//! The stored forms of the checkpoint: the records of the state topic, the entries of the journal in
//! Redis, and the state with which a partition is opened.
//!
//! ```text
//! key:   offramp/<term>/<number>
//! value: version u8 | 1 if this is the last part, or else 0 | a part of one change
//! ```
//!
//! No key is written twice, except with a tombstone. [`offramp_core::Terms`] explains the terms.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use offramp_core::{
    Checkpoint, CheckpointChange, HistoryChanges, JournalEntry, Offset, Offsets, Partition,
    PartitionChange, PartitionCheckpoint, PauseHistory, RetryState, Terms, Token,
    UnfinishedOffsets,
};

use crate::layout::{HasLayout, struct_layout};
use crate::stored::{Format, stored_as_postcard};
use crate::{Error, Stored};

const RECORD: Format = Format { what: "record of the checkpoint", version: 1 };

/// A part fits in a topic of Kafka's default `max.message.bytes`.
const PART_BYTES: usize = 512 << 10;

stored_as_postcard!(CheckpointChange, "checkpoint", version 1);
struct_layout!(CheckpointChange as CheckpointChangeV1 {
    partitions: BTreeMap<Partition, Option<PartitionChange>>,
    pauses: Option<PauseHistory>,
});

stored_as_postcard!(JournalEntry, "entry of the journal", version 1);
struct_layout!(JournalEntry as JournalEntryV1 {
    partition: Partition,
    id: Token,
    follows: Option<Token>,
    change: PartitionChange,
});

stored_as_postcard!(PartitionCheckpoint, "restored state", version 1, if is_sound);

fn is_sound(state: &PartitionCheckpoint) -> bool {
    state.unfinished.is_sound()
}

/// It is stored as the change from an empty state.
impl HasLayout for PartitionCheckpoint {
    type Layout = <PartitionChange as HasLayout>::Layout;

    fn to_layout(&self) -> Self::Layout {
        self.change_since(&Self::default()).to_layout()
    }

    fn from_layout(layout: Self::Layout) -> Self {
        let mut state = Self::default();
        state.apply(PartitionChange::from_layout(layout));
        state
    }
}

/// Each history follows the distance from the offset before. Many messages fail alike, so their
/// errors are listed once, and a history has its error's position instead of its text.
type PackedHistories = (Vec<String>, Vec<(u64, Option<(u32, <RetryState as HasLayout>::Layout)>)>);

impl HasLayout for PartitionChange {
    type Layout = (<(UnfinishedOffsets, Offsets) as HasLayout>::Layout, PackedHistories);

    fn to_layout(&self) -> Self::Layout {
        let (mut errors, mut positions, mut last) = (Vec::new(), HashMap::new(), 0);
        let mut histories = Vec::with_capacity(self.histories.len());
        for (&offset, history) in &self.histories {
            let packed = history.as_deref().map(|history| {
                let position = positions.entry(&*history.error).or_insert_with(|| {
                    errors.push(history.error.clone());
                    errors.len() as u32 - 1
                });
                (*position, RetryState { error: String::new(), ..*history }.to_layout())
            });
            histories.push((offset.abs_diff(std::mem::replace(&mut last, offset)), packed));
        }
        ((self.unfinished.to_layout(), self.in_doubt.to_layout()), (errors, histories))
    }

    fn from_layout((offsets, (errors, packed)): Self::Layout) -> Self {
        let ((unfinished, in_doubt), mut offset) =
            (HasLayout::from_layout(offsets), Offset::default());
        let unpack = |(position, history): (u32, _)| {
            let error = errors.get(position as usize).cloned().unwrap_or_default();
            Arc::new(RetryState { error, ..RetryState::from_layout(history) })
        };
        let histories = HistoryChanges::from_iter(packed.into_iter().map(|(step, history)| {
            offset = offset.saturating_add_unsigned(step);
            (offset, history.map(unpack))
        }));
        Self { unfinished, in_doubt, histories }
    }
}

/// The key of a record of the state topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateKey {
    pub term: Token,
    pub number: u32,
}

impl StateKey {
    pub fn encode(self) -> Vec<u8> {
        format!("offramp/{}/{}", self.term, self.number).into_bytes()
    }

    /// `None` for a key that something else wrote.
    pub fn decode(key: &[u8]) -> Option<Self> {
        let (term, number) = str::from_utf8(key).ok()?.strip_prefix("offramp/")?.split_once('/')?;
        Some(Self {
            term: Token(u64::from_str_radix(term, 16).ok()?),
            number: number.parse().ok()?,
        })
    }
}

/// The values of the records that hold a change.
pub fn encode_state_records(change: &CheckpointChange) -> Vec<Vec<u8>> {
    let bytes = change.encode();
    let count = bytes.len().div_ceil(PART_BYTES);
    let record = |(part, n): (&[u8], _)| [&[RECORD.version, u8::from(n == count)], part].concat();
    bytes.chunks(PART_BYTES).zip(1..).map(record).collect()
}

/// The checkpoint of the newest term whose snapshot is complete, given the records' values.
pub fn decode_checkpoint(terms: Terms<Vec<u8>>) -> Result<Option<Checkpoint>, Error> {
    for records in terms.newest_first() {
        let (mut checkpoint, mut bytes) = (None::<Checkpoint>, Vec::new());
        for record in records {
            let (&is_last, part) = RECORD.body(&record)?.split_first().ok_or(RECORD.damaged())?;
            bytes.extend_from_slice(part);
            if is_last == 1 {
                let change = CheckpointChange::decode(&std::mem::take(&mut bytes))?;
                checkpoint.get_or_insert_default().apply(change);
            }
        }
        if let Some(checkpoint) = checkpoint {
            let is_sound = checkpoint.partitions.values().all(|state| is_sound(state));
            return if is_sound { Ok(Some(checkpoint)) } else { Err(RECORD.damaged()) };
        }
    }
    Ok(None)
}
