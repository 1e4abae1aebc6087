//! A batch's index: its fixed part, a count, then the entries as differences.

use offramp_core::{Entry, Index, Priority, Timestamp};

use crate::stored::{VERSION, append, body, take};
use crate::{Error, Stored};

const WHAT: &str = "batch index";

/// Steps of offset and slot, then bytes, due time, priority and key hash.
type Packed = (u64, u16, u32, u64, u8, [u8; 8]);

impl Stored for Index {
    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(128 + 16 * self.entries.len());
        bytes.push(VERSION);
        let mut last = (0, 0);
        let pack = |entry: &Entry| -> Packed {
            let (offset, slot) = std::mem::replace(&mut last, (entry.offset, entry.slot));
            let (due, key) = (entry.due.0, entry.key.to_le_bytes());
            (
                entry.offset.abs_diff(offset),
                entry.slot - slot,
                entry.bytes,
                due,
                entry.priority.0,
                key,
            )
        };
        append(bytes, &(self, self.entries.iter().map(pack).collect::<Vec<_>>()))
    }

    fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut rest = body(bytes, WHAT)?;
        let (mut index, packed): (Self, Vec<Packed>) = take(&mut rest, WHAT)?;
        let sound = rest.is_empty() && (1..=Self::MAX_ENTRIES).contains(&packed.len());
        index.entries = sound
            .then(|| unpack(&packed, index.levels.len().min(Priority::LIMIT)))
            .flatten()
            .ok_or(Error::Damaged { what: WHAT })?;
        Ok(index)
    }
}

fn unpack(packed: &[Packed], levels: usize) -> Option<Vec<Entry>> {
    let mut entries = Vec::with_capacity(packed.len());
    let (mut offset, mut slot, mut total) = (0_i64, 0_u16, 0_u32);
    for &(offset_step, slot_step, bytes, due, priority, key) in packed {
        offset = offset.checked_add_unsigned(offset_step)?;
        slot = slot.checked_add(slot_step)?;
        total = total.checked_add(bytes)?;
        let rises = entries.is_empty() || (offset_step > 0 && slot_step > 0);
        let in_range = offset < i64::MAX && usize::from(slot) < Index::MAX_ENTRIES;
        if !rises || !in_range || usize::from(priority) >= levels {
            return None;
        }
        let (key, due, priority) = (u64::from_le_bytes(key), Timestamp(due), Priority(priority));
        entries.push(Entry { offset, key, due, bytes, slot, priority });
    }
    Some(entries)
}
