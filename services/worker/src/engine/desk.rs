//! Where claimed messages wait for a slot, and outcomes for the link.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use offramp_config::Queue;
use offramp_core::{Admission, Breaker, Lane, MessageRef, Outcome, Priority, Timestamp};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::unsettled::UnsettledCalls;
use super::{Metrics, Parcel};
use crate::message::Message;

/// A claimed message that has not started after this long goes back, for a worker that is free.
/// So does the rest of a slow chain, which lets more urgent work in between.
pub(super) const STALE: Duration = Duration::from_millis(250);
/// A slot takes about this much work at once, so that a quick handler rarely meets the lock.
const HAND: Duration = Duration::from_micros(50);
const MAX_HAND: usize = 128;

pub(super) struct Desk {
    state: Mutex<State>,
    /// Wakes one idle slot, which wakes the next if it leaves messages behind.
    work: Notify,
    /// Wakes the link.
    pub news: Notify,
    /// How many messages one call takes.
    pub batch: usize,
    call_time: Option<Duration>,
    pub metrics: Metrics,
    pub unsettled: UnsettledCalls,
    /// With weights, the order of claiming is the order of starting.
    by_priority: bool,
    born: Instant,
}

struct State {
    waiting: [VecDeque<Stack>; Priority::LIMIT],
    load: Load,
    ended: Ended,
    breaker: Breaker,
    /// Nothing starts after this, since the lease may be over.
    leased_until: Instant,
}

/// Consecutive tickets of a claim: whole chains, or the rest of one.
struct Stack {
    parcel: Arc<Parcel>,
    tickets: Range<usize>,
}

/// How busy the worker is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub busy_slots: usize,
    /// Slots that are neither busy nor free: nobody has asked them for a message.
    pub away_slots: usize,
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
    pub returned: Vec<(Arc<Parcel>, Range<usize>)>,
    pub starts: Vec<(MessageRef, Timestamp)>,
    /// One of the calls may still be going on, so no key's next message may follow, even after success.
    pub unsettled: bool,
    pub handled: u64,
    pub busy: Duration,
}

/// What one slot holds.
#[derive(Default)]
pub(super) struct Hand {
    /// The fronts of different chains.
    pub unstarted: VecDeque<Message>,
    pub ended: Ended,
    is_busy: bool,
}

impl Desk {
    pub fn new(queue: &Queue, metrics: Metrics, batch: usize, call_time: Option<Duration>) -> Self {
        let born = Instant::now();
        let load = Load {
            busy_slots: 0,
            away_slots: 0,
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
            unsettled: UnsettledCalls::default(),
            by_priority: queue.weights.is_none(),
            born,
        }
    }

    /// Hands in a slot's outcomes and waits for more messages. False once the desk is closed.
    pub async fn swap(&self, hand: &mut Hand) -> bool {
        loop {
            {
                let (mut state, now) = (self.lock(), Instant::now());
                self.hand_in(&mut state, hand, now);
                let fits =
                    state.load.pace.map_or(1, |pace| HAND.as_nanos() / pace.as_nanos().max(1));
                let batch = self.batch_at(state.load.pace);
                state.deal(&mut hand.unstarted, (fits as usize).clamp(1, MAX_HAND).max(batch), now);
                let was_busy = std::mem::replace(&mut hand.is_busy, !hand.unstarted.is_empty());
                state.load.busy_slots =
                    state.load.busy_slots + usize::from(hand.is_busy) - usize::from(was_busy);
                if was_busy || !state.ended.returned.is_empty() {
                    self.news.notify_one();
                }
                if state.load.closed || (hand.is_busy && state.load.chains > 0) {
                    self.work.notify_one();
                }
                if hand.is_busy || state.load.closed {
                    return hand.is_busy;
                }
            }
            self.work.notified().await;
        }
    }

    /// Empties the hand of a slot whose call has not ended at once, so that nothing waits for it.
    pub fn put_down(&self, hand: &mut Hand) {
        if !hand.unstarted.is_empty() || !hand.ended.outcomes.is_empty() {
            self.hand_in(&mut self.lock(), hand, Instant::now());
            self.work.notify_one();
            self.news.notify_one();
        }
    }

    /// Counts so many slots as away, before they run.
    pub fn send_away(&self, slots: usize) {
        self.lock().load.away_slots = slots;
    }

    /// Hands in the outcomes of a busy slot, which is then away.
    pub fn step_out(&self, hand: &mut Hand) {
        let mut state = self.lock();
        self.hand_in(&mut state, hand, Instant::now());
        state.load.busy_slots -= usize::from(std::mem::take(&mut hand.is_busy));
        state.load.away_slots += 1;
        self.work.notify_one();
        self.news.notify_one();
    }

    pub fn step_in(&self) {
        self.lock().load.away_slots -= 1;
        self.news.notify_one();
    }

    pub fn deliver(&self, parcels: Vec<Parcel>, leased_until: Instant) {
        let mut state = self.lock();
        state.leased_until = leased_until;
        for parcel in parcels {
            let (rank, tickets) = (self.rank(&parcel), 0..parcel.claim.run.tickets.len());
            let stack = Stack { parcel: Arc::new(parcel), tickets };
            state.load.add(&stack);
            state.waiting[rank].push_back(stack);
        }
        if state.load.chains > 0 {
            self.work.notify_one();
        }
    }

    /// Takes what has ended, in exchange for an empty `ended`, and says how things stand.
    pub fn collect(&self, ended: &mut Ended, now: Instant) -> (Load, Admission) {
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

    fn hand_in(&self, state: &mut State, hand: &mut Hand, now: Instant) {
        let (time, was_up) = (self.time(now), state.breaker.outage().is_none());
        for message in hand.unstarted.drain(..).rev() {
            self.resume(state, message.parcel, message.position);
        }
        let is_settled = !std::mem::take(&mut hand.ended.unsettled);
        for (message, outcome) in hand.ended.outcomes.iter().rev() {
            let (parcel, position) = (&message.parcel, message.position);
            match (parcel.has_follower(position), outcome) {
                (false, _) => {}
                (true, Outcome::Done) if is_settled && !parcel.void.is_cancelled() => {
                    self.resume(state, parcel.clone(), position + 1)
                }
                (true, _) => state
                    .ended
                    .returned
                    .push((parcel.clone(), position + 1..parcel.chain_end(position))),
            }
        }
        for (message, outcome) in &hand.ended.outcomes {
            state.breaker.record(outcome, message.attempt(), time);
        }
        if was_up && state.breaker.outage().is_some() {
            state.return_where(|_| true);
        }
        state.ended.outcomes.append(&mut hand.ended.outcomes);
        state.ended.starts.append(&mut hand.ended.starts);
        let (handled, busy) =
            (std::mem::take(&mut hand.ended.handled), std::mem::take(&mut hand.ended.busy));
        state.ended.handled += handled;
        state.ended.busy += busy;
        if handled > 0 {
            let pace = busy / handled as u32;
            state.load.pace = Some(state.load.pace.map_or(pace, |old| (old * 7 + pace) / 8));
        }
    }

    /// Puts a chain back in front, from this ticket on.
    fn resume(&self, state: &mut State, parcel: Arc<Parcel>, position: usize) {
        let (rank, tickets) = (self.rank(&parcel), position..parcel.chain_end(position));
        let stack = Stack { parcel, tickets };
        state.load.add(&stack);
        state.waiting[rank].push_front(stack);
    }

    fn batch_at(&self, pace: Option<Duration>) -> usize {
        let Some(call_time) = self.call_time else { return self.batch };
        let fits = pace.map_or(1, |pace| call_time.as_nanos() / pace.as_nanos().max(1));
        fits.clamp(1, self.batch as u128) as usize
    }

    fn rank(&self, parcel: &Parcel) -> usize {
        match parcel.claim.run.header.lane {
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
    fn deal(&mut self, hand: &mut VecDeque<Message>, count: usize, now: Instant) {
        if self.load.closed || now >= self.leased_until {
            return self.return_where(|_| true);
        }
        for waiting in &mut self.waiting {
            while hand.len() < count {
                let Some(mut stack) = waiting.pop_front() else { break };
                if stack.is_stale(now) {
                    self.load.remove(&stack.parcel, stack.tickets.clone());
                    self.ended.returned.push((stack.parcel, stack.tickets));
                    continue;
                }
                let first = stack.tickets.start;
                while hand.len() < count && !stack.tickets.is_empty() {
                    let position = stack.tickets.start;
                    stack.tickets.start = stack.parcel.chain_end(position);
                    hand.push_back(Message { parcel: stack.parcel.clone(), position, span: None });
                }
                self.load.remove(&stack.parcel, first..stack.tickets.start);
                self.load.last_start = now;
                if !stack.tickets.is_empty() {
                    waiting.push_front(stack);
                }
            }
        }
    }

    fn return_stale(&mut self, now: Instant) {
        if self.load.closed {
            return self.return_where(|_| true);
        }
        let is_stale =
            |waiting: &VecDeque<Stack>| waiting.front().is_some_and(|stack| stack.is_stale(now));
        if self.waiting.iter().any(is_stale) {
            if self.load.last_start + STALE <= now {
                self.load.pace = None;
            }
            self.return_where(|stack| stack.is_stale(now));
        }
    }

    fn return_where(&mut self, goes_back: impl Fn(&Stack) -> bool) {
        for waiting in &mut self.waiting {
            waiting.retain(|stack| {
                if goes_back(stack) {
                    self.load.remove(&stack.parcel, stack.tickets.clone());
                    self.ended.returned.push((stack.parcel.clone(), stack.tickets.clone()));
                }
                !goes_back(stack)
            });
        }
    }
}

impl Stack {
    #[inline]
    fn is_stale(&self, now: Instant) -> bool {
        now >= self.parcel.start + STALE
    }
}

impl Load {
    fn add(&mut self, stack: &Stack) {
        let (chains, bytes) = stack.parcel.measure(stack.tickets.clone());
        (self.chains, self.messages, self.bytes) =
            (self.chains + chains, self.messages + stack.tickets.len(), self.bytes + bytes);
    }

    fn remove(&mut self, parcel: &Parcel, tickets: Range<usize>) {
        let (chains, bytes) = parcel.measure(tickets.clone());
        (self.chains, self.messages, self.bytes) =
            (self.chains - chains, self.messages - tickets.len(), self.bytes - bytes);
    }
}
