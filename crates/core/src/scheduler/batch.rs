//! One staged batch, as the scheduler holds it.

use std::collections::BTreeMap;

use super::chains::ChainId;
use super::messages::State;
use crate::{Charge, Entry, Index, Marks, Note, Offset, Priority, Rules, Timestamp};

/// What is asked of a message on every step of its way, small enough to stay in the cache.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cell {
    /// Where its payload starts, and its size.
    pub start: u32,
    pub bytes: u32,
    pub chain: Option<ChainId>,
    pub state: State,
    /// Under today's levels, which need not be the index's.
    pub priority: Priority,
}

#[derive(Debug)]
pub(super) struct Batch {
    pub index: Index,
    /// One for each entry.
    pub cells: Vec<Cell>,
    /// Every slot is its own position: no finished message lies between two entries.
    pub dense: bool,
    pub first_offset: Offset,
    pub notes: BTreeMap<u16, Note>,
    pub source: u32,
    /// Its place in line: when it was staged, but never before an earlier batch of its partition.
    pub turn: Timestamp,
    pub payload_bytes: u32,
    pub stored_bytes: u64,
    pub unfinished: u32,
    pub unfinished_bytes: u32,
    pub parked: u32,
    pub charge: Charge,
    pub last_finish: Timestamp,
    /// Its marks differ from the stored ones.
    pub marked: bool,
    /// It is in the list of touched batches.
    pub touched: bool,
    pub copy_timer: Option<Timestamp>,
    /// One of its messages has come back since the last decisions.
    pub returned: bool,
    /// The slots of messages that are out again, although an earlier call has since succeeded.
    pub succeeded_late: Vec<u16>,
}

impl Batch {
    /// A batch whose unfinished messages are all blocked, until they are placed.
    pub fn new(
        index: Index,
        marks: Option<Marks>,
        source: u32,
        turn: Timestamp,
        rules: &Rules,
        now: Timestamp,
    ) -> Self {
        let marks =
            marks.unwrap_or_else(|| Marks { charge: Charge::fresh(&index), ..Marks::default() });
        let state = |n: usize| match marks.finished.get(n / 8) {
            Some(byte) if byte & (1 << (n % 8)) != 0 => State::Finished,
            _ => State::Blocked,
        };
        let level =
            |n| index.levels.get(n).map_or(rules.default, |name: &String| rules.level(name));
        let priorities: [Priority; Priority::LIMIT] = std::array::from_fn(level);
        let cell = |(n, entry): (usize, &Entry)| {
            let priority = priorities[entry.priority.index() % Priority::LIMIT];
            Cell { start: 0, bytes: entry.bytes, chain: None, state: state(n), priority }
        };
        let mut batch = Self {
            cells: index.entries.iter().enumerate().map(cell).collect(),
            dense: false,
            first_offset: 0,
            index,
            notes: marks.notes,
            source,
            turn,
            payload_bytes: 0,
            stored_bytes: 0,
            unfinished: 0,
            unfinished_bytes: 0,
            parked: 0,
            charge: marks.charge,
            last_finish: now,
            marked: false,
            touched: false,
            copy_timer: None,
            returned: false,
            succeeded_late: Vec::new(),
        };
        batch.measure();
        batch
    }

    /// Derives the sizes from the index and the states.
    pub fn measure(&mut self) {
        (self.payload_bytes, self.unfinished, self.unfinished_bytes) = (0, 0, 0);
        for cell in &mut self.cells {
            cell.start = self.payload_bytes;
            self.payload_bytes += cell.bytes;
            if cell.state != State::Finished {
                self.unfinished += 1;
                self.unfinished_bytes += cell.bytes;
            }
        }
        let entries = &self.index.entries;
        self.dense = entries.last().is_some_and(|last| usize::from(last.slot) + 1 == entries.len());
        self.first_offset = entries.first().map_or(0, |first| first.offset);
        self.stored_bytes = self.index.stored_bytes();
    }

    /// The offset of the last finished message.
    pub fn newest_finished(&self) -> Option<Offset> {
        let position = self.cells.iter().rposition(|cell| cell.state == State::Finished)?;
        Some(self.index.entries[position].offset)
    }

    pub fn last_offset(&self) -> Offset {
        self.index.entries.last().map_or(0, |entry| entry.offset)
    }

    /// The unfinished entries, with their states.
    pub fn open(&self) -> impl Iterator<Item = (&Entry, State)> {
        let all = self.index.entries.iter().zip(self.cells.iter().map(|cell| cell.state));
        all.filter(|(_, state)| *state != State::Finished)
    }

    pub fn open_slots(&self) -> Vec<u16> {
        self.open().map(|(entry, _)| entry.slot).collect()
    }

    /// The invalid messages that have not been given up yet.
    pub fn unnoted_refusals(&self) -> Vec<(u16, String)> {
        let is_open =
            |slot| self.find(slot).is_some_and(|n| self.cells[n].state != State::Finished);
        let refusals = self.index.invalid.iter().map(|(slot, why)| (*slot, why.clone()));
        refusals.filter(|(slot, _)| !self.notes.contains_key(slot) && is_open(*slot)).collect()
    }

    pub fn marks(&self) -> Marks {
        let byte = |cells: &[Cell]| {
            cells
                .iter()
                .rev()
                .fold(0, |bits, cell| bits << 1 | u8::from(cell.state == State::Finished))
        };
        let finished = self.cells.chunks(8).map(byte).collect();
        Marks { finished, notes: self.notes.clone(), charge: self.charge }
    }

    /// Where a slot's entry and cell are.
    #[inline]
    pub fn find(&self, slot: u16) -> Option<usize> {
        match self.dense {
            true => Some(usize::from(slot)).filter(|&position| position < self.cells.len()),
            false => self.index.entries.binary_search_by_key(&slot, |entry| entry.slot).ok(),
        }
    }

    #[inline]
    pub fn position(&self, slot: u16) -> usize {
        self.find(slot).expect("an unfinished message has an entry")
    }

    #[inline]
    pub fn cell(&self, slot: u16) -> &Cell {
        &self.cells[self.position(slot)]
    }
}
