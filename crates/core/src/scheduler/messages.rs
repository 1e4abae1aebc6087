//! The staged messages and their states. Every change of state goes through here, which keeps
//! the counts true.

use foldhash::HashMap;

use super::Counts;
use super::batch::{Batch, Cell};
use super::chains::ChainId;
use crate::{BatchId, Entry, Fate, MessageRef, Note, Priority, Rules, Timestamp};

/// A staged message, by the scheduler's own handle of its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct At {
    pub batch: u32,
    pub slot: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// In a lane or a claim.
    Out,
    /// Out, in a chain whose earlier messages have not finished.
    Following,
    /// Waits its key's turn.
    Blocked,
    /// In the dead lane, or claimed from it.
    Dying,
    /// Given up under exactly-once, and out for a worker to look for its receipt.
    Doubted,
    /// Under at-most-once, waits for the commit to pass it.
    Withheld,
    /// Waits for its due time.
    Parked,
    /// Waits for an operator.
    Held,
    /// Waits behind a parked or held message of its key.
    Behind,
    Finished,
}

const STATES: usize = State::Finished as usize + 1;

impl State {
    pub fn is_parked(self) -> bool {
        matches!(self, Self::Parked | Self::Held | Self::Behind)
    }

    /// Whether a ticket for it exists.
    pub fn is_out(self) -> bool {
        matches!(self, Self::Out | Self::Following | Self::Dying | Self::Doubted)
    }

    /// Whether only its chain keeps it from running.
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Blocked | Self::Behind)
    }
}

#[derive(Debug, Default)]
pub(super) struct Messages {
    batches: Vec<Option<Batch>>,
    vacant: Vec<u32>,
    handles: HashMap<BatchId, u32>,
    /// By priority and state.
    counts: [[u64; STATES]; Priority::LIMIT],
    parked: u64,
    touched: Vec<u32>,
}

impl Messages {
    pub fn insert(&mut self, batch: Batch) -> u32 {
        for cell in &batch.cells {
            self.counts[cell.priority.index()][cell.state as usize] += 1;
        }
        let handle = self.vacant.pop().unwrap_or_else(|| {
            self.batches.push(None);
            self.batches.len() as u32 - 1
        });
        self.handles.insert(batch.index.id.batch, handle);
        self.batches[handle as usize] = Some(batch);
        self.touch(handle);
        handle
    }

    pub fn remove(&mut self, handle: u32) -> Batch {
        let batch = self.batches[handle as usize].take().expect("a batch is removed once");
        self.handles.remove(&batch.index.id.batch);
        self.vacant.push(handle);
        batch
    }

    /// The message, if a ticket for it is out. Any other belongs to an earlier opening.
    #[inline]
    pub fn find_out(&self, message: MessageRef) -> Option<At> {
        let at = At { batch: *self.handles.get(&message.batch)?, slot: message.slot };
        self.state_if_present(at)?.is_out().then_some(at)
    }

    /// The message, if it is staged and unfinished.
    pub fn find(&self, message: MessageRef) -> Option<At> {
        let at = At { batch: *self.handles.get(&message.batch)?, slot: message.slot };
        (self.state_if_present(at)? != State::Finished).then_some(at)
    }

    pub fn contains(&self, handle: u32) -> bool {
        self.batches[handle as usize].is_some()
    }

    #[inline]
    pub fn batch(&self, handle: u32) -> &Batch {
        self.batches[handle as usize].as_ref().expect("the batch has unfinished messages")
    }

    #[inline]
    pub fn batch_mut(&mut self, handle: u32) -> &mut Batch {
        self.batches[handle as usize].as_mut().expect("the batch has unfinished messages")
    }

    #[inline]
    pub fn entry(&self, at: At) -> &Entry {
        let batch = self.batch(at.batch);
        &batch.index.entries[batch.position(at.slot)]
    }

    #[inline]
    pub fn priority(&self, at: At) -> Priority {
        self.cell(at).priority
    }

    #[inline]
    pub fn cell(&self, at: At) -> &Cell {
        self.batch(at.batch).cell(at.slot)
    }

    pub fn set_chain(&mut self, at: At, chain: ChainId) {
        let batch = self.batch_mut(at.batch);
        let position = batch.position(at.slot);
        batch.cells[position].chain = Some(chain);
    }

    /// Whether any message at all is parked.
    #[inline]
    pub fn has_parked(&self) -> bool {
        self.parked > 0
    }

    #[inline]
    pub fn state(&self, at: At) -> State {
        self.cell(at).state
    }

    #[inline]
    pub fn state_if_present(&self, at: At) -> Option<State> {
        let batch = self.batches[at.batch as usize].as_ref()?;
        Some(batch.cells[batch.find(at.slot)?].state)
    }

    #[inline]
    pub fn note(&self, at: At) -> Option<&Note> {
        self.batch(at.batch).notes.get(&at.slot)
    }

    pub fn note_mut(&mut self, at: At) -> &mut Note {
        let due = self.entry(at).due;
        self.touch(at.batch);
        let batch = self.batch_mut(at.batch);
        batch.marked = true;
        batch.notes.entry(at.slot).or_insert_with(|| Note { due, ..Note::default() })
    }

    /// Whether the message will be tried, and from when.
    #[inline]
    pub fn prospects(&self, at: At) -> (Fate, Timestamp) {
        self.note(at).map_or_else(|| (Fate::Open, self.entry(at).due), |note| (note.fate, note.due))
    }

    #[inline]
    pub fn set(&mut self, at: At, state: State) {
        self.touch(at.batch);
        let batch = self.batches[at.batch as usize].as_mut().expect("it was just touched");
        let position = batch.position(at.slot);
        let cell = &mut batch.cells[position];
        let old = std::mem::replace(&mut cell.state, state);
        let counts = &mut self.counts[cell.priority.index() % Priority::LIMIT];
        counts[old as usize] -= 1;
        counts[state as usize] += 1;
        self.parked = self.parked + u64::from(state.is_parked()) - u64::from(old.is_parked());
        batch.parked = batch.parked + u32::from(state.is_parked()) - u32::from(old.is_parked());
        if state == State::Finished {
            batch.unfinished -= 1;
            batch.unfinished_bytes -= cell.bytes;
            batch.marked = true;
            if !batch.notes.is_empty() {
                batch.notes.remove(&at.slot);
            }
        }
    }

    #[inline]
    pub fn touch(&mut self, handle: u32) {
        if !std::mem::replace(&mut self.batch_mut(handle).touched, true) {
            self.touched.push(handle);
        }
    }

    /// The batches in which something has changed since the last call.
    pub fn take_touched(&mut self) -> Vec<u32> {
        let touched = std::mem::take(&mut self.touched);
        touched.iter().for_each(|&handle| self.batch_mut(handle).touched = false);
        touched
    }

    pub fn count(&self, priority: Priority, state: State) -> u64 {
        self.counts[priority.index()][state as usize]
    }

    pub fn batch_count(&self) -> u64 {
        self.handles.len() as u64
    }

    pub fn counts(&self, rules: &Rules) -> Vec<Counts> {
        let of_level = |(name, counts): (&String, &[u64; STATES])| {
            let sum = |states: &[State]| states.iter().map(|state| counts[*state as usize]).sum();
            Counts {
                name: name.clone(),
                out: sum(&[State::Doubted, State::Out, State::Withheld]),
                blocked: sum(&[State::Following, State::Blocked]),
                parked: sum(&[State::Parked, State::Held, State::Behind]),
                dying: sum(&[State::Dying]),
            }
        };
        rules.levels.iter().zip(&self.counts).map(of_level).collect()
    }
}
