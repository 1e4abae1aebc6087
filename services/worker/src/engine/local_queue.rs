//! Where claimed messages wait for a slot, and outcomes for the link.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use offramp_config::Queue;
use offramp_core::{Admission, Breaker, Lane, MessageRef, Outcome, Priority, Timestamp};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::unsettled::OpenCalls;
use super::{FetchedClaim, Metrics};
use crate::message::Message;

/// A claimed message that has not started after this long goes back, for a worker that is free.
/// So does the rest of a slow chain, which lets more urgent work in between.
pub(super) const STALE: Duration = Duration::from_millis(250);
/// A slot takes about this much work at once, so that a quick handler rarely meets the lock.
const BUFFER_TIME: Duration = Duration::from_micros(50);
const MAX_BUFFER_MESSAGES: usize = 128;

pub(super) struct LocalQueue {
    state: Mutex<State>,
    /// Wakes one idle slot, which wakes the next if it leaves messages behind.
    work: Notify,
    /// Wakes the link.
    pub news: Notify,
    /// How many messages one call takes.
    pub batch: usize,
    call_time: Option<Duration>,
    pub metrics: Metrics,
    pub unsettled: OpenCalls,
    /// With weights, the order of claiming is the order of starting.
    by_priority: bool,
    born: Instant,
}

struct State {
    waiting: [VecDeque<EntryRange>; Priority::LIMIT],
    load: WorkerLoad,
    ended: Ended,
    breaker: Breaker,
    /// Nothing starts after this, since the lease may be over.
    leased_until: Instant,
}

/// Consecutive tickets of a claim: whole chains, or the rest of one.
struct EntryRange {
    fetched: Arc<FetchedClaim>,
    entries: Range<usize>,
}

/// How busy the worker is.
#[derive(Clone, Copy, Debug)]
pub(super) struct WorkerLoad {
    pub busy_slots: usize,
    /// Slots that are neither busy nor free: nobody has asked them for a message.
    pub unavailable_slots: usize,
    /// What waits for a slot.
    pub chains: usize,
    pub messages: usize,
    pub bytes: usize,
    /// The recent time for one message; unknown at first and after a surprise.
    pub pace: Option<Duration>,
    /// How many messages a call takes at that pace.
    pub batch: usize,
    pub last_start: Instant,
    pub closed: bool,
}

/// What the slots have left for the link.
#[derive(Default)]
pub(super) struct Ended {
    pub outcomes: Vec<(Message, Outcome)>,
    /// Tickets that go back unstarted.
    pub returned: Vec<(Arc<FetchedClaim>, Range<usize>)>,
    pub starts: Vec<(MessageRef, Timestamp)>,
    /// One of the calls may still be going on, so no key's next message may follow, even after success.
    pub unsettled: bool,
    pub handled: u64,
    pub busy: Duration,
}

/// What one slot holds.
#[derive(Default)]
pub(super) struct SlotBuffer {
    /// The fronts of different chains.
    pub unstarted: VecDeque<Message>,
    pub ended: Ended,
    is_busy: bool,
}

impl LocalQueue {
    pub fn new(queue: &Queue, metrics: Metrics, batch: usize, call_time: Option<Duration>) -> Self {
        let born = Instant::now();
        let load = WorkerLoad {
            busy_slots: 0,
            unavailable_slots: 0,
            chains: 0,
            messages: 0,
            bytes: 0,
            pace: None,
            batch: 1,
            last_start: born,
            closed: false,
        };
        let state = State {
            waiting: Default::default(),
            load,
            ended: Ended::default(),
            breaker: Breaker::default(),
            leased_until: born,
        };
        Self {
            state: Mutex::new(state),
            work: Notify::new(),
            news: Notify::new(),
            batch,
            call_time,
            metrics,
            unsettled: OpenCalls::default(),
            by_priority: queue.weights.is_none(),
            born,
        }
    }

    /// Hands in a slot's outcomes and waits for more messages. False once the desk is closed.
    pub async fn swap(&self, buffer: &mut SlotBuffer) -> bool {
        loop {
            {
                let (mut state, now) = (self.lock(), Instant::now());
                self.return_buffer(&mut state, buffer, now);
                let fits = state
                    .load
                    .pace
                    .map_or(1, |pace| BUFFER_TIME.as_nanos() / pace.as_nanos().max(1));
                let batch = self.batch_at(state.load.pace);
                state.fill_buffer(
                    &mut buffer.unstarted,
                    (fits as usize).clamp(1, MAX_BUFFER_MESSAGES).max(batch),
                    now,
                );
                let was_busy = std::mem::replace(&mut buffer.is_busy, !buffer.unstarted.is_empty());
                state.load.busy_slots =
                    state.load.busy_slots + usize::from(buffer.is_busy) - usize::from(was_busy);
                if was_busy || !state.ended.returned.is_empty() {
                    self.news.notify_one();
                }
                if state.load.closed || (buffer.is_busy && state.load.chains > 0) {
                    self.work.notify_one();
                }
                if buffer.is_busy || state.load.closed {
                    return buffer.is_busy;
                }
            }
            self.work.notified().await;
        }
    }

    /// Empties the hand of a slot whose call has not ended at once, so that nothing waits for it.
    pub fn return_unstarted(&self, buffer: &mut SlotBuffer) {
        if !buffer.unstarted.is_empty() || !buffer.ended.outcomes.is_empty() {
            self.return_buffer(&mut self.lock(), buffer, Instant::now());
            self.work.notify_one();
            self.news.notify_one();
        }
    }

    /// Counts so many slots as away, before they run.
    pub fn mark_unavailable(&self, slots: usize) {
        self.lock().load.unavailable_slots = slots;
    }

    /// Hands in the outcomes of a busy slot, which is then away.
    pub fn become_unavailable(&self, buffer: &mut SlotBuffer) {
        let mut state = self.lock();
        self.return_buffer(&mut state, buffer, Instant::now());
        state.load.busy_slots -= usize::from(std::mem::take(&mut buffer.is_busy));
        state.load.unavailable_slots += 1;
        self.work.notify_one();
        self.news.notify_one();
    }

    pub fn become_available(&self) {
        self.lock().load.unavailable_slots -= 1;
        self.news.notify_one();
    }

    pub fn deliver(&self, claims: Vec<FetchedClaim>, leased_until: Instant) {
        let mut state = self.lock();
        state.leased_until = leased_until;
        for fetched in claims {
            let (rank, entries) = (self.rank(&fetched), 0..fetched.claim.run.entries.len());
            let range = EntryRange { fetched: Arc::new(fetched), entries };
            state.load.add(&range);
            state.waiting[rank].push_back(range);
        }
        if state.load.chains > 0 {
            self.work.notify_one();
        }
    }

    /// Takes what has ended, in exchange for an empty `ended`, and says how things stand.
    pub fn collect(&self, ended: &mut Ended, now: Instant) -> (WorkerLoad, Admission) {
        let mut state = self.lock();
        state.return_stale(now);
        state.load.batch = self.batch_at(state.load.pace);
        std::mem::swap(&mut state.ended, ended);
        (state.load, state.breaker.admission(self.time(now)))
    }

    /// Drops what waits, since the claims are no longer this worker's.
    pub fn withdraw(&self) {
        let mut state = self.lock();
        state.leased_until = self.born;
        state.return_where(|_| true);
    }

    /// Waits until no call is running. Only the link may, since this takes its wake-ups.
    pub async fn calls_ended(&self) {
        while self.lock().load.busy_slots > 0 {
            self.news.notified().await;
        }
    }

    /// Notes that a probe was claimed.
    pub fn probed(&self) {
        self.lock().breaker.probed(self.time(Instant::now()));
    }

    /// The handler's last error, while it is taken to be down.
    pub fn outage(&self) -> Option<String> {
        self.lock().breaker.outage().map(|(_, error)| error.to_owned())
    }

    /// The instant of one of the breaker's times.
    pub fn instant(&self, time: Timestamp) -> Instant {
        self.born + time.since(Timestamp(0))
    }

    /// Starts nothing more. Each slot ends when its call does.
    pub fn close(&self) {
        self.lock().load.closed = true;
        self.work.notify_one();
        self.news.notify_one();
    }

    fn return_buffer(&self, state: &mut State, buffer: &mut SlotBuffer, now: Instant) {
        let (time, was_up) = (self.time(now), state.breaker.outage().is_none());
        for message in buffer.unstarted.drain(..).rev() {
            self.resume(state, message.fetched, message.position);
        }
        let is_settled = !std::mem::take(&mut buffer.ended.unsettled);
        for (message, outcome) in buffer.ended.outcomes.iter().rev() {
            let (fetched, position) = (&message.fetched, message.position);
            match (fetched.has_follower(position), outcome) {
                (false, _) => {}
                (true, Outcome::Done) if is_settled && !fetched.void.is_cancelled() => {
                    self.resume(state, fetched.clone(), position + 1)
                }
                (true, _) => state
                    .ended
                    .returned
                    .push((fetched.clone(), position + 1..fetched.chain_end(position))),
            }
        }
        for (message, outcome) in &buffer.ended.outcomes {
            state.breaker.record(outcome, message.attempt(), time);
        }
        if was_up && state.breaker.outage().is_some() {
            state.return_where(|_| true);
        }
        state.ended.outcomes.append(&mut buffer.ended.outcomes);
        state.ended.starts.append(&mut buffer.ended.starts);
        let (handled, busy) =
            (std::mem::take(&mut buffer.ended.handled), std::mem::take(&mut buffer.ended.busy));
        state.ended.handled += handled;
        state.ended.busy += busy;
        if handled > 0 {
            let pace = busy / handled as u32;
            state.load.pace = Some(state.load.pace.map_or(pace, |old| (old * 7 + pace) / 8));
        }
    }

    /// Puts a chain back in front, from this ticket on.
    fn resume(&self, state: &mut State, fetched: Arc<FetchedClaim>, position: usize) {
        let (rank, entries) = (self.rank(&fetched), position..fetched.chain_end(position));
        let range = EntryRange { fetched, entries };
        state.load.add(&range);
        state.waiting[rank].push_front(range);
    }

    fn batch_at(&self, pace: Option<Duration>) -> usize {
        let Some(call_time) = self.call_time else { return self.batch };
        let fits = pace.map_or(1, |pace| call_time.as_nanos() / pace.as_nanos().max(1));
        fits.clamp(1, self.batch as u128) as usize
    }

    fn rank(&self, fetched: &FetchedClaim) -> usize {
        match fetched.claim.run.header.lane {
            Lane::Work(priority) if self.by_priority => priority.index() % Priority::LIMIT,
            _ => 0,
        }
    }

    fn time(&self, now: Instant) -> Timestamp {
        Timestamp((now - self.born).as_millis() as u64)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Takes the first message of up to `count` chains, the most urgent first.
    fn fill_buffer(&mut self, buffer: &mut VecDeque<Message>, count: usize, now: Instant) {
        if self.load.closed || now >= self.leased_until {
            return self.return_where(|_| true);
        }
        for waiting in &mut self.waiting {
            while buffer.len() < count {
                let Some(mut range) = waiting.pop_front() else { break };
                if range.is_stale(now) {
                    self.load.remove(&range.fetched, range.entries.clone());
                    self.ended.returned.push((range.fetched, range.entries));
                    continue;
                }
                let first = range.entries.start;
                while buffer.len() < count && !range.entries.is_empty() {
                    let position = range.entries.start;
                    range.entries.start = range.fetched.chain_end(position);
                    buffer.push_back(Message {
                        fetched: range.fetched.clone(),
                        position,
                        span: None,
                    });
                }
                self.load.remove(&range.fetched, first..range.entries.start);
                self.load.last_start = now;
                if !range.entries.is_empty() {
                    waiting.push_front(range);
                }
            }
        }
    }

    fn return_stale(&mut self, now: Instant) {
        if self.load.closed {
            return self.return_where(|_| true);
        }
        let is_stale = |waiting: &VecDeque<EntryRange>| {
            waiting.front().is_some_and(|range| range.is_stale(now))
        };
        if self.waiting.iter().any(is_stale) {
            if self.load.last_start + STALE <= now {
                self.load.pace = None;
            }
            self.return_where(|range| range.is_stale(now));
        }
    }

    fn return_where(&mut self, goes_back: impl Fn(&EntryRange) -> bool) {
        for waiting in &mut self.waiting {
            waiting.retain(|range| {
                if goes_back(range) {
                    self.load.remove(&range.fetched, range.entries.clone());
                    self.ended.returned.push((range.fetched.clone(), range.entries.clone()));
                }
                !goes_back(range)
            });
        }
    }
}

impl EntryRange {
    #[inline]
    fn is_stale(&self, now: Instant) -> bool {
        now >= self.fetched.start + STALE
    }
}

impl WorkerLoad {
    fn add(&mut self, range: &EntryRange) {
        let (chains, bytes) = range.fetched.measure(range.entries.clone());
        (self.chains, self.messages, self.bytes) =
            (self.chains + chains, self.messages + range.entries.len(), self.bytes + bytes);
    }

    fn remove(&mut self, fetched: &FetchedClaim, entries: Range<usize>) {
        let (chains, bytes) = fetched.measure(entries.clone());
        (self.chains, self.messages, self.bytes) =
            (self.chains - chains, self.messages - entries.len(), self.bytes - bytes);
    }
}
