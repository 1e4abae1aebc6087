//! Key order: one chain of a key is out at a time.

use std::collections::VecDeque;
use std::num::NonZeroU32;

use foldhash::HashMap;

use super::messages::{At, State};
use super::unsettled::Allowed;
use super::{Recall, Scheduler};
use crate::{Delivery, Entry, Fate, Lane, Offset, Priority, Timestamp};

/// A position in [`Chains::all`], from 1.
pub(super) type ChainId = NonZeroU32;
/// A source and a key hash.
type Key = (u32, u64);

/// A chain ends where its batches pass a multiple of this many offsets. All keys then cross a partition in step, and
/// a claim's messages lie in a few neighbouring batches.
const WINDOW: i64 = 1 << 14;
const MAX_MESSAGES: usize = 1024;
const MAX_BYTES: u32 = 1 << 20;

/// The unfinished messages of one key.
#[derive(Debug, Default)]
pub(super) struct Chain {
    key: Key,
    /// No offset in it is higher.
    highest: Offset,
    /// In the order of their offsets.
    pub queue: VecDeque<At>,
    /// How many of them are with the workers.
    out: u32,
    /// How many of them have each priority.
    priorities: [u32; Priority::LIMIT],
    /// Where those that are out were published.
    pub published: Option<(Priority, Timestamp)>,
    /// Its messages below this offset were claimed by a worker that was lost. They go out one at a
    /// time, so that another loss shows which of them was running.
    pub one_by_one_below: Offset,
    /// Its head was parked, and no message has been left blocked behind it.
    resting: bool,
    touched: bool,
}

impl Chain {
    /// Order beats priority, so the key's earlier messages inherit the most urgent one.
    fn priority(&self) -> Priority {
        Priority(self.priorities.iter().position(|&count| count > 0).unwrap_or(0) as u8)
    }
}

#[derive(Debug, Default)]
pub(super) struct Chains {
    /// A chain that has ended is left in place, for the next key to use.
    all: Vec<Chain>,
    vacant: Vec<ChainId>,
    by_key: HashMap<Key, ChainId>,
    touched: Vec<ChainId>,
}

impl Chains {
    #[inline]
    pub fn get(&self, id: ChainId) -> &Chain {
        &self.all[id.get() as usize - 1]
    }

    #[inline]
    pub fn get_mut(&mut self, id: ChainId) -> &mut Chain {
        &mut self.all[id.get() as usize - 1]
    }

    /// Has the chain looked at before the next decisions.
    #[inline]
    pub fn touch(&mut self, id: ChainId) -> &mut Chain {
        if !std::mem::replace(&mut self.get_mut(id).touched, true) {
            self.touched.push(id);
        }
        self.get_mut(id)
    }

    pub fn touch_key(&mut self, key: Key) {
        if let Some(&id) = self.by_key.get(&key) {
            self.touch(id);
        }
    }

    pub fn touch_all(&mut self) {
        for id in Vec::from_iter(self.by_key.values().copied()) {
            self.touch(id);
        }
    }

    fn of_key(&mut self, key: Key) -> ChainId {
        *self.by_key.entry(key).or_insert_with(|| {
            let id = self.vacant.pop().unwrap_or_else(|| {
                self.all.push(Chain::default());
                ChainId::new(self.all.len() as u32).expect("one was just pushed")
            });
            self.all[id.get() as usize - 1].key = key;
            id
        })
    }

    fn end(&mut self, id: ChainId) {
        let chain = self.get_mut(id);
        let (key, mut queue) = (chain.key, std::mem::take(&mut chain.queue));
        queue.shrink_to(4);
        *chain = Chain { queue, ..Chain::default() };
        self.by_key.remove(&key);
        self.vacant.push(id);
    }
}

impl Scheduler {
    /// Adds a new message to its chain, if it has one, and says how it would wait there.
    #[inline]
    pub(super) fn join_chain(&mut self, at: At) -> State {
        let (source, &Entry { key, offset, .. }) =
            (self.messages.batch(at.batch).source, self.messages.entry(at));
        let Some(key) = self.settings.order.chain_key(key) else { return State::Blocked };
        let id = self.chains.of_key((source, key));
        self.messages.set_chain(at, id);
        let (messages, chain) = (&self.messages, self.chains.touch(id));
        // It is the last, unless look-ahead staged its key before order was asked for.
        let place = match offset >= chain.highest {
            true => chain.queue.len(),
            false => chain.queue.partition_point(|other| messages.entry(*other).offset < offset),
        };
        chain.highest = chain.highest.max(offset);
        chain.queue.insert(place, at);
        chain.priorities[messages.priority(at).index()] += 1;
        let is_parked =
            |before| messages.has_parked() && messages.state(chain.queue[before]).is_parked();
        if chain.resting || place.checked_sub(1).is_some_and(is_parked) {
            State::Behind
        } else {
            State::Blocked
        }
    }

    #[inline]
    pub(super) fn chain_of(&self, at: At) -> Option<ChainId> {
        self.messages.cell(at).chain
    }

    /// Notes that a message was claimed before this scheduler was loaded.
    pub(super) fn resume_out(&mut self, at: At) {
        let state = match (self.messages.prospects(at).0, self.chain_of(at)) {
            (_, Some(id)) => {
                let chain = self.chains.get_mut(id);
                chain.out += 1;
                if chain.out == 1 { State::Out } else { State::Following }
            }
            (Fate::Dead(_), None) if self.may_have_receipt(at) => State::Out,
            (Fate::Dead(_), None) => State::Dying,
            (_, None) => State::Out,
        };
        self.messages.set(at, state);
    }

    /// Notes that a message's ticket, if it has one, is used up, and whether it is finished.
    pub(super) fn return_to_chain(&mut self, at: At, finished: bool) {
        let Some(id) = self.chain_of(at) else { return };
        let chain = self.chains.touch(id);
        if matches!(self.messages.state(at), State::Out | State::Following) {
            chain.out -= 1;
        }
        if finished {
            if chain.queue.pop_front_if(|head| *head == at).is_none() {
                chain.queue.retain(|other| *other != at);
            }
            chain.priorities[self.messages.priority(at).index()] -= 1;
        }
    }

    pub(super) fn advance_chains(&mut self) {
        for id in std::mem::take(&mut self.chains.touched) {
            let chain = self.chains.get_mut(id);
            chain.touched = false;
            let Some(&head) = chain.queue.front() else {
                self.chains.end(id);
                continue;
            };
            match self.messages.state(head) {
                state if chain.out > 0 => {
                    if state == State::Following {
                        self.messages.set(head, State::Out);
                    }
                    // If nobody has claimed it yet, it comes back and goes to the higher lane.
                    let priority = chain.priority();
                    if let Some((lane, turn)) =
                        chain.published.take_if(|(lane, _)| priority < *lane)
                    {
                        self.decisions.recall(Recall { lane: Lane::Work(lane), turn: Some(turn) });
                    }
                }
                State::Parked | State::Held => self.rest(id),
                State::Behind => {
                    self.wake(id);
                    self.release(id);
                }
                State::Blocked => self.release(id),
                State::Withheld => self.note_free(head),
                _ => {}
            }
        }
    }

    /// Parks all that waits behind a parked head. It looks once, since a held key may be long.
    fn rest(&mut self, id: ChainId) {
        let chain = self.chains.get_mut(id);
        if std::mem::replace(&mut chain.resting, true) {
            return;
        }
        for &at in &chain.queue {
            if self.messages.state(at) == State::Blocked {
                self.messages.set(at, State::Behind);
            }
        }
    }

    /// Undoes [`Self::rest`], as far as the next message that is parked for its own sake.
    fn wake(&mut self, id: ChainId) {
        for &at in &self.chains.get(id).queue {
            match self.messages.state(at) {
                State::Parked | State::Held => break,
                State::Behind => self.messages.set(at, State::Blocked),
                _ => {}
            }
        }
    }

    /// Makes the front of a chain ready.
    fn release(&mut self, id: ChainId) {
        let allowed = self.allowed(self.chains.get(id).queue[0]);
        let chain = self.chains.get_mut(id);
        chain.resting = false;
        if let Allowed::Nothing(_) = allowed {
            return;
        }
        let (head, priority) = (chain.queue[0], chain.priority());
        let window = self.messages.batch(head.batch).first_offset / WINDOW;
        // Under at-most-once, all that a lost worker had claimed becomes dead letters.
        let single = self.settings.rate_limited
            || self.settings.delivery == Delivery::AtMostOnce
            || allowed == Allowed::WithoutFollowers
            || self.messages.runs_alone(head)
            || (chain.one_by_one_below > 0
                && self.messages.entry(head).offset < chain.one_by_one_below);
        // What follows the last message of that priority has no claim to it.
        let mut urgent = chain.priorities[priority.index()];
        let mut bytes = 0;
        for &at in chain.queue.iter().take(if single { 1 } else { MAX_MESSAGES }) {
            let batch = self.messages.batch(at.batch);
            let fits = urgent > 0 && bytes < MAX_BYTES && batch.first_offset / WINDOW == window;
            if at != head
                && !(fits
                    && batch.cell(at.slot).state.is_waiting()
                    && !self.messages.runs_alone(at))
            {
                break;
            }
            urgent -= u32::from(batch.cell(at.slot).priority == priority);
            bytes += batch.cell(at.slot).bytes;
            chain.out += 1;
            self.messages.set(at, if at == head { State::Out } else { State::Following });
        }
        let length = chain.out;
        self.make_ready(head, Lane::Work(priority), length);
    }
}
