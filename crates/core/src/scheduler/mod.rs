//! The prioritizer's state machine: events and the time in, decisions and the next deadline out.

mod batch;
mod chains;
mod decisions;
mod explain;
mod messages;
mod outcomes;
mod progress;
mod publish;
mod release;
mod settling;
mod unsettled;
mod upkeep;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use self::batch::Batch;
use self::chains::Chains;
pub use self::decisions::{Copying, Counts, Decisions, Recall, Summary, Totals, Traced, Wait};
pub use self::explain::{Explanation, Whereabouts};
use self::messages::{At, Messages, State};
pub use self::progress::Progress;
use self::publish::Ready;
use self::release::{Demand, Release};
pub use self::unsettled::Settling;
use self::unsettled::UnsettledCalls;
use crate::{
    Charge, Delivery, Event, Fate, Index, Lane, Marks, MessageRef, Offset, Order, Partition,
    Pauses, Priority, Reason, RetryPolicy, Rules, Staged, Timestamp, UnsettledCall,
};

/// The settings of a queue that decide what runs next.
#[derive(Clone, Debug)]
pub struct Settings {
    pub rules: Rules,
    pub order: Order,
    pub retry: RetryPolicy,
    /// How long an ingestor's word that more is coming holds lower priorities back.
    pub lease: Duration,
    /// Priorities get shares, so none waits for another.
    pub weighted: bool,
    /// Each attempt needs its own permit, so chains go out one message at a time.
    pub rate_limited: bool,
    /// Under exactly-once a message may have had its effect, whatever was reported: only its
    /// receipt can tell.
    pub delivery: Delivery,
    pub settling: Settling,
}

/// A queue as a new prioritizer finds it, read in this order after the lanes were cleared.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub summary: Summary,
    pub partitions: Vec<Staged>,
    pub batches: Vec<(Index, Option<Marks>)>,
    /// What the claims have not reported.
    pub claimed: Vec<MessageRef>,
    /// The whole inbox. [`Scheduler::load`] handles it.
    pub inbox: Vec<Event>,
    pub pauses: Pauses,
    pub unsettled: Vec<UnsettledCall>,
}

/// Decides what may run next in one queue.
#[derive(Debug)]
pub struct Scheduler {
    settings: Settings,
    /// They never change: the prioritizer is made to load anew instead.
    pauses: Pauses,
    random: fastrand::Rng,
    sources: Vec<Source>,
    source_of: HashMap<Partition, u32>,
    messages: Messages,
    chains: Chains,
    unsettled: UnsettledCalls,
    /// When parked messages fall due. An entry may be outdated, so each is checked when it fires.
    timers: BinaryHeap<Reverse<(Timestamp, At)>>,
    /// When to look again at mostly finished batches.
    copy_timers: BinaryHeap<Reverse<(Timestamp, u32)>>,
    ready: Vec<Ready>,
    /// The sources whose progress is to be written, and when at the earliest.
    progressed: BTreeSet<u32>,
    next_progress: Timestamp,
    /// The time of the last decisions.
    decided_at: Timestamp,
    /// The sources that hold lower priorities back, and until when.
    coming: HashMap<u32, Timestamp>,
    demand: Demand,
    totals: Totals,
    decisions: Decisions,
}

/// A partition, as the scheduler knows it.
#[derive(Debug)]
struct Source {
    staged: Staged,
    /// Its batches, by their first offset.
    batches: BTreeSet<(Offset, u32)>,
    last_turn: Timestamp,
    newest_finished: Offset,
    /// Its messages from this offset on are paused.
    limit: Offset,
    release: Release,
}

impl Scheduler {
    pub fn load(settings: Settings, snapshot: Snapshot, seed: u64, now: Timestamp) -> Self {
        let mut scheduler = Self {
            unsettled: UnsettledCalls::new(settings.settling, settings.order, snapshot.unsettled),
            settings,
            pauses: snapshot.pauses,
            random: fastrand::Rng::with_seed(seed),
            sources: Vec::new(),
            source_of: HashMap::default(),
            messages: Messages::default(),
            chains: Chains::default(),
            timers: BinaryHeap::new(),
            copy_timers: BinaryHeap::new(),
            ready: Vec::new(),
            progressed: BTreeSet::new(),
            next_progress: now,
            decided_at: now,
            coming: HashMap::default(),
            demand: Demand::default(),
            totals: snapshot.summary.totals,
            decisions: Decisions::default(),
        };
        for staged in snapshot.partitions {
            // Its unknown priorities are counted when the inbox announces them, and only then.
            scheduler.stage(Staged { unknown_priorities: 0, ..staged }, Vec::new(), now);
        }
        let mut out: HashSet<MessageRef> = snapshot.claimed.into_iter().collect();
        let mut announced = HashSet::default();
        for event in &snapshot.inbox {
            out.extend(event.messages());
            if let Event::Staged(_, batches) = event {
                announced.extend(batches.iter().map(|index| index.id.batch));
            }
        }
        // Batches that the inbox announces come in by that road, in their order.
        let mut batches = snapshot.batches;
        batches.retain(|(index, _)| !announced.contains(&index.id.batch));
        batches.sort_by_key(|(index, _)| index.entries.first().map(|entry| entry.offset));
        scheduler.decisions.lost = batches.len() as u64 != snapshot.summary.batches;
        for (index, marks) in batches {
            scheduler.admit(index, marks, &out, now);
        }
        for event in snapshot.inbox {
            scheduler.handle(event, now);
        }
        scheduler
    }

    pub fn handle(&mut self, event: Event, now: Timestamp) {
        match event {
            Event::Staged(staged, batches) => self.stage(staged, batches, now),
            Event::Reported(report) => self.report(&report, now),
            Event::Revoked(run) => self.revoke(&run, now),
            Event::Recalled(run) => self.take_back(&run, now),
            Event::Committed { partition, generation, offset } => {
                self.confirm(&partition, generation, offset, now)
            }
            Event::Hungry => self.demand.hungry = true,
            Event::Command { partition, offset, action } => {
                self.command(&partition, offset, action, now);
            }
            Event::Unsettled(call) => self.note_unsettled(call),
            Event::Settled { id, done } => self.settle(id, done, now),
        }
    }

    /// Everything that must be stored, in one step with dropping the events that led to it.
    pub fn take_decisions(&mut self, now: Timestamp) -> Decisions {
        self.follow_clock(now);
        self.fire_timers(now);
        self.settle_overdue(now);
        self.advance_chains();
        self.keep_batches(now);
        self.publish();
        if self.settings.delivery == Delivery::AtMostOnce {
            self.ask_for_commits(now);
        }
        if now >= self.next_progress && !self.progressed.is_empty() {
            self.record_progress(now);
        }
        self.coming.retain(|_, until| *until > now);
        let mut decisions = std::mem::take(&mut self.decisions);
        decisions.unsettled = self.unsettled.take_changes();
        decisions.summary = Summary {
            totals: self.totals,
            batches: self.messages.batch_count(),
            gate: self.coming.keys().map(|&source| self.topic_priority(source)).min(),
            priorities: self.messages.counts(&self.settings.rules),
        };
        decisions
    }

    /// When [`Self::take_decisions`] has something new to say, even if no event arrives.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let due = self.timers.peek().map(|Reverse((due, _))| *due);
        let copy = self.copy_timers.peek().map(|Reverse((due, _))| *due);
        let progress = (!self.progressed.is_empty()).then_some(self.next_progress);
        let settled = self.unsettled.next_deadline().map(|(deadline, _)| deadline);
        let coming = self.coming.values().copied().min();
        [due, copy, progress, settled, coming].into_iter().flatten().min()
    }

    /// Puts all outstanding progress into the next decisions, for a last commit.
    pub fn hurry_progress(&mut self) {
        self.next_progress = Timestamp(0);
    }

    fn stage(&mut self, staged: Staged, batches: Vec<Index>, now: Timestamp) {
        let source = *self.source_of.entry(staged.partition.clone()).or_insert_with(|| {
            self.sources.push(Source {
                staged: staged.clone(),
                batches: BTreeSet::new(),
                last_turn: Timestamp(0),
                newest_finished: -1,
                limit: self.pauses.limit(&staged.partition),
                release: Release::default(),
            });
            self.sources.len() as u32 - 1
        });
        // Opening a partition again makes the prioritizer load anew, so another opening is older.
        if self.sources[source as usize].staged.opening == staged.opening {
            let gates = !self.settings.weighted && !self.settings.rules.topics.is_empty();
            if gates && staged.more_coming && self.sources[source as usize].limit == Offset::MAX {
                self.coming.insert(source, now + self.settings.lease);
            } else {
                self.coming.remove(&source);
            }
            self.totals.unknown_priorities += staged.unknown_priorities;
            self.sources[source as usize].staged = staged;
            self.progressed.insert(source);
        }
        for index in batches {
            self.totals.staged += index.entries.len() as u64;
            self.admit(index, None, &HashSet::default(), now);
        }
    }

    /// Takes in a batch. Those of its messages that are in `out` will come back by an event.
    fn admit(
        &mut self,
        index: Index,
        marks: Option<Marks>,
        out: &HashSet<MessageRef>,
        now: Timestamp,
    ) {
        let current = |&source: &u32| self.sources[source as usize].staged.opening == index.opening;
        let Some(number) = self.source_of.get(&index.partition).copied().filter(current) else {
            // The partition starts again, while workers may still be running these.
            for entry in &index.entries {
                if self.settings.order.chain_key(entry.key).is_some()
                    && out.contains(&MessageRef { batch: index.id.batch, slot: entry.slot })
                {
                    self.unsettled.insert(Self::claim_of(&index, entry, now));
                }
            }
            let charge = marks.map_or_else(|| Charge::fresh(&index), |marks| marks.charge);
            self.decisions.recharge(&index, charge, Charge::default());
            return self.decisions.freed.push(index.id);
        };
        let source = &mut self.sources[number as usize];
        source.last_turn = source.last_turn.max(index.staged_at);
        let batch = Batch::new(index, marks, number, source.last_turn, &self.settings.rules, now);
        let (id, first, unfinished) =
            (batch.index.id.batch, batch.first_offset, batch.open_slots());
        let refused = batch.unnoted_refusals();
        let handle = self.messages.insert(batch);
        source.batches.insert((first, handle));
        for (slot, error) in refused {
            self.give_up(At { batch: handle, slot }, Reason::Invalid, &error, now);
        }
        for slot in unfinished {
            let at = At { batch: handle, slot };
            let waiting = self.join_chain(at);
            if out.is_empty() || !out.contains(&MessageRef { batch: id, slot }) {
                if self.settings.delivery == Delivery::AtMostOnce {
                    self.doubt(at, now);
                }
                self.place(at, waiting, now);
            } else {
                self.resume_out(at);
            }
        }
    }

    /// Gives a message that nobody has claimed the state that its history calls for. One that
    /// belongs to a chain and could run is left `waiting` for the chain to release it.
    fn place(&mut self, at: At, waiting: State, now: Timestamp) {
        let (fate, due) = self.messages.prospects(at);
        let chain = self.chain_of(at);
        let state = match fate {
            Fate::Held(_) => State::Held,
            _ if due > now => {
                self.timers.push(Reverse((due, at)));
                State::Parked
            }
            Fate::Dead(_) if self.may_have_receipt(at) => {
                self.make_ready(at, Lane::Work(self.messages.priority(at)), 0);
                State::Doubted
            }
            Fate::Dead(_) => {
                self.make_ready(at, Lane::Dead, 0);
                State::Dying
            }
            Fate::Open if self.is_paused(at) => State::Parked,
            Fate::Open if self.withhold(at) => State::Withheld,
            Fate::Open if chain.is_some() => waiting,
            Fate::Open => {
                self.make_ready(at, Lane::Work(self.messages.priority(at)), 0);
                State::Out
            }
        };
        self.messages.set(at, state);
        if let Some(chain) = chain {
            self.chains.touch(chain);
        }
    }

    /// A clock that was set back must not suspend commits, or keep lanes closed, for that long.
    fn follow_clock(&mut self, now: Timestamp) {
        if now < std::mem::replace(&mut self.decided_at, now) {
            self.next_progress = now;
        }
        let latest = now + self.settings.lease;
        self.coming.values_mut().for_each(|until| *until = latest.min(*until));
    }

    fn fire_timers(&mut self, now: Timestamp) {
        while let Some(&Reverse((_, at))) = self.timers.peek().filter(|next| next.0.0 <= now) {
            self.timers.pop();
            if self.messages.state_if_present(at) == Some(State::Parked)
                && self.messages.prospects(at).1 <= now
            {
                self.place(at, State::Behind, now);
            }
        }
    }

    #[inline]
    fn is_paused(&self, at: At) -> bool {
        let limit = self.sources[self.messages.batch(at.batch).source as usize].limit;
        limit != Offset::MAX && self.messages.entry(at).offset >= limit
    }

    fn may_have_receipt(&self, at: At) -> bool {
        self.settings.delivery == Delivery::ExactlyOnce
            && !self.messages.note(at).is_some_and(|note| note.unreceipted)
    }

    fn topic_priority(&self, source: u32) -> Priority {
        self.settings.rules.of_topic(&self.sources[source as usize].staged.partition.topic)
    }
}
