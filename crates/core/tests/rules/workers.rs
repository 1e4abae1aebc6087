//! A scheduler with tenants, and slots that take its messages millisecond by millisecond.

use std::collections::{BTreeMap, VecDeque};

use offramp_core::{
    Decisions, Event, IndexEntry, Lane, MessageRef, Offset, Order, Outcome, Report, Run,
    SchedulerSettings, TenantRules, TenantsSummary, Timestamp,
};

use crate::queue::{NORMAL, TestQueue, message, settings, staged};

/// A call of the handler. Its times count from the start of the test.
#[derive(Clone, Debug)]
pub struct Call {
    pub tenant: String,
    pub start: u64,
    pub end: u64,
    pub attempt: u32,
    pub outcome: Outcome,
    message: MessageRef,
}

pub struct Workers {
    pub queue: TestQueue,
    pub calls: Vec<Call>,
    pub last: Decisions,
    start: Timestamp,
    slots: usize,
    lane: VecDeque<Run>,
    running: Vec<Call>,
    next_offset: Offset,
}

impl Workers {
    pub fn new(slots: usize, tenants: TenantRules) -> Self {
        let mut queue =
            TestQueue::new(SchedulerSettings { tenants: Some(tenants), ..settings(Order::None) });
        queue.handle(Event::SlotsCounted { calls: slots as u64, messages: slots as u64 });
        let (calls, last, lane, running) = Default::default();
        Self { start: queue.now, queue, calls, last, slots, lane, running, next_offset: 0 }
    }

    pub fn now(&self) -> u64 {
        self.queue.now.0 - self.start.0
    }

    pub fn send(&mut self, tenant: &str, messages: Offset) {
        let offsets = self.next_offset..self.next_offset + messages;
        self.next_offset = offsets.end;
        let entries =
            Vec::from_iter(offsets.map(|offset| IndexEntry { bytes: 10, ..message(offset) }));
        for entries in entries.chunks(1_000) {
            let mut index = self.queue.index(entries);
            index.tenants = entries.iter().map(|_| Some(tenant)).collect();
            self.queue.announce(staged(self.next_offset).unread, vec![index]);
        }
    }

    /// `handler` gets the tenant and the time, and gives the call's milliseconds and its outcome.
    pub fn run(&mut self, millis: u64, mut handler: impl FnMut(&str, u64) -> (u64, Outcome)) {
        for _ in 0..millis {
            self.queue.now.0 += 1;
            let (now, mut report) = (self.now(), Report::default());
            for call in self.running.extract_if(.., |call| call.end <= now) {
                report.push_timed(
                    call.message,
                    call.outcome,
                    1_000 * (call.end - call.start) as u32,
                );
            }
            let is_due =
                self.queue.scheduler.next_deadline().is_some_and(|at| at <= self.queue.now);
            if !report.is_empty() || is_due {
                self.queue.handle(Event::Reported(report));
                while self.step() {}
            }
            while self.running.len() < self.slots
                && let Some(run) = self.lane.front_mut()
            {
                let entry = run.entries.remove(0);
                let (tenant, message) =
                    (run.tenant(&entry).unwrap().to_owned(), run.message(&entry));
                let (millis, outcome) = handler(&tenant, now);
                let call = Call {
                    tenant,
                    start: now,
                    end: now + millis,
                    attempt: entry.attempt,
                    outcome,
                    message,
                };
                self.calls.push(call.clone());
                self.running.push(call);
                self.lane.pop_front_if(|run| run.entries.is_empty());
            }
        }
    }

    pub fn calls_of(&self, tenant: &str) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(move |call| call.tenant == tenant)
    }

    /// The most calls that a tenant has had open at once.
    pub fn most_at_once(&self, tenant: &str) -> i32 {
        let mut changes = BTreeMap::<u64, i32>::new();
        for call in self.calls_of(tenant) {
            *changes.entry(call.start).or_default() += 1;
            *changes.entry(call.end).or_default() -= 1;
        }
        let open = changes
            .values()
            .scan(0, |open, change| Some(*open + change).inspect(|sum| *open = *sum));
        open.max().unwrap_or(0)
    }

    pub fn summary(&self) -> &TenantsSummary {
        self.last.summary.tenants.as_ref().unwrap()
    }

    /// Stores the scheduler's decisions as Redis would, and returns whether runs were taken back.
    fn step(&mut self) -> bool {
        self.last = self.queue.decide();
        let is_recalled = |run: &Run| {
            self.last
                .recalls
                .iter()
                .any(|of| of.priority == NORMAL && of.covers(run.header.position))
        };
        let (recalled, kept): (VecDeque<_>, _) = self.lane.drain(..).partition(is_recalled);
        self.lane = kept;
        let mut fronts = Box::<offramp_core::LaneFronts>::default();
        fronts[NORMAL.index()] = self.lane.front().map(|run| run.header.order());
        self.queue.handle(Event::LanesObserved(fronts));
        self.lane
            .extend(self.last.runs.iter().filter(|run| run.header.lane != Lane::Dead).cloned());
        self.lane.make_contiguous().sort_by_key(|run| run.header.order());
        recalled.into_iter().map(|run| self.queue.handle(Event::Recalled(run))).count() > 0
    }
}
