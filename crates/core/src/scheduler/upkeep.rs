//! Freeing, copying and charging batches, so that Redis holds little but unfinished messages.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use super::batch::Batch;
use super::messages::State;
use super::{Copying, Scheduler};
use crate::{Charge, Timestamp};

/// How long nothing of a batch must finish before its messages that are not parked count as
/// stragglers.
const STRAGGLING: Duration = Duration::from_millis(500);
/// A copy must free at least this much.
const WORTH_COPYING: u32 = 2048;
/// Redis does nothing else while it copies, so one step copies only this many ranges and bytes.
const STEP_RANGES: usize = 4096;
const STEP_BYTES: u32 = 4 << 20;
const NOTE_OVERHEAD: usize = 32;

impl Scheduler {
    pub(super) fn keep_batches(&mut self, now: Timestamp) {
        while let Some(&Reverse((time, handle))) =
            self.copy_timers.peek().filter(|next| next.0.0 <= now)
        {
            self.copy_timers.pop();
            // The handle may have passed to another batch since.
            if self.messages.contains(handle)
                && self.messages.batch(handle).copy_timer == Some(time)
            {
                self.messages.batch_mut(handle).copy_timer = None;
                self.messages.touch(handle);
            }
        }
        let (mut ranges, mut bytes) = (0, 0);
        for handle in self.messages.take_touched() {
            let batch = self.messages.batch_mut(handle);
            batch.returned = false;
            self.progressed.insert(batch.source);
            if batch.marked {
                let newest = &mut self.sources[batch.source as usize].newest_finished;
                *newest = batch.newest_finished().unwrap_or(-1).max(*newest);
            }
            if batch.unfinished == 0 {
                self.free(handle);
                continue;
            }
            match self.copy_time(handle, now) {
                Some(time) if time <= now && ranges < STEP_RANGES && bytes < STEP_BYTES => {
                    let copying = self.copy(handle);
                    ranges += copying.ranges.len();
                    bytes += self.messages.batch(handle).payload_bytes;
                    self.decisions.freed.push(copying.from);
                    self.decisions.copies.push(copying);
                }
                Some(time) => self.look_again(handle, time),
                None => {}
            }
            self.store_marks(handle);
        }
    }

    fn look_again(&mut self, handle: u32, time: Timestamp) {
        let timer = &mut self.messages.batch_mut(handle).copy_timer;
        if timer.is_none() {
            *timer = Some(time);
            self.copy_timers.push(Reverse((time, handle)));
        }
    }

    fn free(&mut self, handle: u32) {
        let batch = self.messages.remove(handle);
        self.sources[batch.source as usize].batches.remove(&(batch.first_offset, handle));
        self.decisions.recharge(&batch.index, batch.charge, Charge::default());
        self.decisions.freed.push(batch.index.id);
    }

    /// When the batch should be copied into a smaller one, if it is mostly finished.
    fn copy_time(&self, handle: u32, now: Timestamp) -> Option<Timestamp> {
        let batch = self.messages.batch(handle);
        let finished_bytes = batch.payload_bytes - batch.unfinished_bytes;
        if finished_bytes < batch.unfinished_bytes.max(WORTH_COPYING) {
            return None;
        }
        if batch.parked == batch.unfinished {
            return Some(now);
        }
        // A copy voids the tickets that still wait in a lane. They are only sent back, but that is
        // a waste while the workers have not even got past this batch.
        let passed = self.sources[batch.source as usize].newest_finished > batch.last_offset();
        Some(if passed { batch.last_finish } else { now } + STRAGGLING)
    }

    fn copy(&mut self, handle: u32) -> Copying {
        let batch = self.messages.batch_mut(handle);
        let (from, ranges) = (batch.index.id, open_ranges(batch));
        let by_offset = &mut self.sources[batch.source as usize].batches;
        by_offset.remove(&(batch.first_offset, handle));
        batch.index.entries = batch.open().map(|(entry, _)| *entry).collect();
        batch.cells.retain(|cell| cell.state != State::Finished);
        batch.cells.shrink_to_fit();
        let entries = &batch.index.entries;
        let is_kept = |slot: &u16| entries.binary_search_by_key(slot, |entry| entry.slot).is_ok();
        batch.index.invalid.retain(|slot, _| is_kept(slot));
        batch.index.traces.retain(|slot, _| is_kept(slot));
        // Each edition is at most half the last, so this cannot overflow.
        batch.index.id.edition += 1;
        batch.measure();
        batch.marked = true;
        by_offset.insert((batch.first_offset, handle));
        Copying { from, ranges, index: batch.index.clone() }
    }

    fn store_marks(&mut self, handle: u32) {
        let batch = self.messages.batch_mut(handle);
        let notes: usize = batch.notes.values().map(|note| NOTE_OVERHEAD + note.error.len()).sum();
        let charge = Charge {
            parked: batch.parked == batch.unfinished,
            bytes: batch.stored_bytes + notes as u64,
        };
        let old = std::mem::replace(&mut batch.charge, charge);
        self.decisions.recharge(&batch.index, old, charge);
        if std::mem::take(&mut batch.marked) || old != charge {
            self.decisions.marks.push((batch.index.id, batch.marks()));
        }
    }
}

/// The byte ranges of the unfinished payloads, neighbours joined.
fn open_ranges(batch: &Batch) -> Vec<Range<u32>> {
    let mut ranges: Vec<Range<u32>> = Vec::new();
    for cell in batch.cells.iter().filter(|cell| cell.state != State::Finished) {
        match ranges.last_mut() {
            Some(last) if last.end == cell.start => last.end += cell.bytes,
            _ => ranges.push(cell.start..cell.start + cell.bytes),
        }
    }
    ranges
}
