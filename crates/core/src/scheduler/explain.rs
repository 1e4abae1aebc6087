//! Where one message is, and why.

use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::messages::{At, State};
use super::unsettled::Allowed;
use crate::{
    Fate, MessageRef, Note, Offset, Partition, PayloadId, Reason, Timestamp, TraceContext,
};

/// All that the prioritizer knows about an unfinished message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    pub offset: Offset,
    pub priority: String,
    pub staged_at: Timestamp,
    pub whereabouts: Whereabouts,
    pub history: Note,
    pub message: MessageRef,
    /// Where its payload is: the value, the start and the size.
    pub payload: (PayloadId, u32, u32),
    pub trace: Option<TraceContext>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Whereabouts {
    /// Ready or running.
    Out,
    /// It waits for this other message of its key, which may be parked, or have a call whose end is
    /// unknown. Its own offset stands for the calls that were open when Redis lost its state.
    Behind {
        offset: Offset,
        parked: bool,
    },
    /// It waits for its delay to end, or for its next attempt.
    Due(Timestamp),
    Held(Reason),
    /// It waits for its dead letter to be written.
    Dying(Reason),
    /// Its partition is paused, or it lies beyond the boundary of a drain.
    Paused,
}

impl Scheduler {
    /// Brings a scheduler that only explains up to date. Unlike decisions, this frees and copies
    /// no batch, so each payload stays where Redis has it.
    pub fn catch_up(&mut self, now: Timestamp) {
        self.fire_timers(now);
        self.settle_overdue(now);
        self.advance_chains();
    }

    /// `None` if the message is not staged, or is finished.
    pub fn explain(&self, partition: &Partition, offset: Offset) -> Option<Explanation> {
        self.find(partition, offset).map(|at| self.explain_at(at))
    }

    /// The messages that wait for a time or an operator and are not paused, partition by partition.
    pub fn parked(&self) -> impl Iterator<Item = (&Partition, Explanation)> {
        self.sources.iter().flat_map(move |source| {
            let places = source.batches.iter().flat_map(|&(_, batch)| {
                let open = self.messages.batch(batch).open();
                let parked = open.filter(|(_, state)| matches!(state, State::Parked | State::Held));
                parked.map(move |(entry, _)| At { batch, slot: entry.slot })
            });
            let places = places.filter(|&at| !self.is_paused(at));
            places.map(|at| (&source.staged.partition, self.explain_at(at)))
        })
    }

    /// How many messages are parked, and a page of them. Those that need an operator come first,
    /// then those that have failed, and last those that only wait.
    pub fn parked_page(&self, skip: usize, limit: usize) -> (usize, Vec<(Partition, Explanation)>) {
        let mut all = Vec::new();
        for source in &self.sources {
            for &(_, handle) in &source.batches {
                let batch = self.messages.batch(handle);
                all.extend(batch.open().filter_map(|(entry, state)| {
                    let rank = match state {
                        State::Held => 0,
                        State::Dying => 1,
                        State::Parked if batch.notes.contains_key(&entry.slot) => 2,
                        State::Parked => 3,
                        State::Behind => 4,
                        _ => return None,
                    };
                    let at = At { batch: handle, slot: entry.slot };
                    Some((rank, &source.staged.partition, entry.offset, at))
                }));
            }
        }
        all.sort_unstable();
        let page = all.iter().skip(skip).take(limit);
        (all.len(), page.map(|&(_, of, _, at)| (of.clone(), self.explain_at(at))).collect())
    }

    pub(super) fn find(&self, partition: &Partition, offset: Offset) -> Option<At> {
        let source = &self.sources[*self.source_of.get(partition)? as usize];
        // Batches of different priorities overlap, so the nearest need not be the one.
        source.batches.range(..=(offset, u32::MAX)).rev().find_map(|&(_, handle)| {
            let batch = self.messages.batch(handle);
            let position =
                batch.index.entries.binary_search_by_key(&offset, |entry| entry.offset).ok()?;
            let at = At { batch: handle, slot: batch.index.entries[position].slot };
            (batch.cells[position].state != State::Finished).then_some(at)
        })
    }

    pub(super) fn explain_at(&self, at: At) -> Explanation {
        let (batch, entry) = (self.messages.batch(at.batch), self.messages.entry(at));
        let head =
            self.chain_of(at).map(|id| self.chains.get(id).queue[0]).filter(|head| *head != at);
        let whereabouts = match (self.messages.prospects(at), self.messages.state(at), head) {
            ((Fate::Dead(reason), _), ..) => Whereabouts::Dying(reason),
            ((Fate::Held(reason), _), ..) => Whereabouts::Held(reason),
            (_, State::Parked, _) if self.is_paused(at) => Whereabouts::Paused,
            ((_, due), State::Parked, _) => Whereabouts::Due(due),
            (_, State::Blocked, None) if let Allowed::Nothing(other) = self.allowed(at) => {
                Whereabouts::Behind { offset: other.unwrap_or(entry.offset), parked: false }
            }
            (_, State::Out, _) | (.., None) => Whereabouts::Out,
            (.., Some(head)) => Whereabouts::Behind {
                offset: self.messages.entry(head).offset,
                parked: self.messages.state(head).is_parked(),
            },
        };
        Explanation {
            offset: entry.offset,
            priority: self.settings.rules.name(batch.cell(at.slot).priority).to_owned(),
            staged_at: batch.index.staged_at,
            whereabouts,
            history: self.messages.note(at).cloned().unwrap_or_default(),
            message: MessageRef { batch: batch.index.id.batch, slot: at.slot },
            payload: (batch.index.id, batch.cell(at.slot).start, entry.bytes),
            trace: batch.index.traces.get(&at.slot).copied(),
        }
    }
}
