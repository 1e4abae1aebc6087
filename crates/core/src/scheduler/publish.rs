//! Packing what is ready into runs.

use super::Scheduler;
use super::messages::{At, State};
use crate::{Fate, Lane, Letter, MessageRef, Offset, Run, RunHeader, Ticket, Timestamp};

/// A run is closed once it has this many tickets, or their payloads this many bytes.
const RUN_TICKETS: usize = 1024;
const RUN_BYTES: u64 = 1 << 20;
/// Every claim of a run carries all its letters.
const RUN_LETTERS: usize = 64;

/// A message, or the front of a chain, that awaits the next decisions. Sorts into claiming order.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ready {
    lane: Lane,
    source: u32,
    turn: Timestamp,
    offset: Offset,
    at: At,
    /// How many messages go out from the front of its chain; zero without one.
    chained: u32,
}

impl Scheduler {
    #[inline]
    pub(super) fn make_ready(&mut self, at: At, lane: Lane, chained: u32) {
        let batch = self.messages.batch(at.batch);
        // What comes back goes before what is still unclaimed of its batch.
        let turn = Timestamp(batch.turn.0.saturating_sub(u64::from(batch.returned)));
        let (source, offset) = (batch.source, self.messages.entry(at).offset);
        self.ready.push(Ready { lane, source, turn, offset, at, chained });
    }

    pub(super) fn publish(&mut self) {
        let mut ready = std::mem::take(&mut self.ready);
        // A deposed prioritizer may hear of the end of what its successor published. Its decisions
        // will be refused, but it must live to learn that.
        ready.retain(|ready| self.messages.state_if_present(ready.at).is_some_and(State::is_out));
        ready.sort();
        let mut rest = ready.as_slice();
        while let Some(first) = rest.first() {
            let mut run = Run { header: self.header(first), tickets: Vec::new() };
            let limit = if first.lane == Lane::Dead { RUN_LETTERS } else { RUN_TICKETS };
            let mut bytes = 0;
            while let Some((next, later)) = rest.split_first() {
                let full = run.tickets.len() >= limit || bytes >= RUN_BYTES;
                let apart = (next.lane, next.source) != (first.lane, first.source)
                    || run.header.alone
                    || self.is_alone(next);
                if !run.tickets.is_empty() && (full || apart) {
                    break;
                }
                bytes += self.add(&mut run, next);
                rest = later;
            }
            self.decisions.runs.push(run);
        }
    }

    fn is_alone(&self, ready: &Ready) -> bool {
        self.messages.runs_alone(ready.at) && self.messages.prospects(ready.at).0 == Fate::Open
    }

    fn header(&self, first: &Ready) -> RunHeader {
        let staged = &self.sources[first.source as usize].staged;
        let staged_at = self.messages.batch(first.at.batch).index.staged_at;
        RunHeader {
            lane: first.lane,
            turn: first.turn,
            first_offset: first.offset,
            ready_at: staged_at.max(self.messages.prospects(first.at).1),
            partition: staged.partition.clone(),
            topic_id: staged.standing.topic_id,
            generation: staged.standing.generation,
            levels: self.settings.rules.levels.clone(),
            ordered: false,
            alone: self.is_alone(first),
            payloads: Vec::new(),
            letters: Vec::new(),
        }
    }

    /// Adds a message or a chain to a run, and gives the size of its payloads.
    fn add(&mut self, run: &mut Run, ready: &Ready) -> u64 {
        let (Lane::Work(lane), 1..) = (ready.lane, ready.chained) else {
            return self.add_ticket(run, ready.at, false);
        };
        let id = self.chain_of(ready.at).expect("it was released by its chain");
        run.header.ordered = true;
        self.chains.get_mut(id).published = Some((lane, run.header.turn));
        let front = self.chains.get(id).queue.iter().take(ready.chained as usize);
        front.map(|&at| self.add_ticket(run, at, at != ready.at)).sum()
    }

    #[inline]
    fn add_ticket(&self, run: &mut Run, at: At, follows: bool) -> u64 {
        let batch = self.messages.batch(at.batch);
        let (cell, note) = (batch.cell(at.slot), batch.notes.get(&at.slot));
        let payloads = &mut run.header.payloads;
        let payload = payloads.iter().rposition(|id| *id == batch.index.id).unwrap_or_else(|| {
            payloads.push(batch.index.id);
            payloads.len() - 1
        });
        run.tickets.push(Ticket {
            payload: payload as u16,
            start: cell.start,
            bytes: cell.bytes,
            slot: at.slot,
            attempt: match cell.state {
                State::Doubted => Ticket::GIVEN_UP,
                _ => note.map_or(0, |note| note.attempts).min(Ticket::MAX_ATTEMPT - 1) + 1,
            },
            priority: cell.priority,
            follows,
        });
        if let (Lane::Dead, Some(note)) = (run.header.lane, note)
            && let Fate::Dead(reason) = note.fate
        {
            run.header.letters.push(Letter {
                message: MessageRef { batch: batch.index.id.batch, slot: at.slot },
                reason,
                attempts: note.attempts,
                failed_at: note.failed_at,
                error: note.error.clone(),
            });
        }
        u64::from(cell.bytes)
    }
}
