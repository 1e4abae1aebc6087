//! Gives each tenant its share of the handler time, within each priority.
//!
//! A tenant has a *clock* for each priority, which its calls advance by their time divided by its
//! weight. The tenant with the earliest clock is published next. A message is charged its expected
//! time when it is published, and the difference when it comes back. A tenant that has had nothing
//! to run starts at the *present*, the clock that the workers have reached, and so saves nothing up.
//!
//! A chain is the staged messages of one key, which must run in order. A run is a list of messages
//! that is published for workers to claim, and a lane holds the runs of one priority.

mod publishing;
mod review;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;

use super::super::message_table::{MessageHandle, MessageTable};
use super::super::retry::RecentCalls;
use super::super::tenants::TenantHandle;
use super::ready::age_rank;
use super::tenant_calls::{LEAST_COST, Slots, TenantCalls, Wait};
use crate::{Offset, Outcome, Priority, RunOrder, Timestamp};

/// A tenant's ready messages are published in this order. One that stops being ready stays listed.
type ReadyMessage = (u64, Offset, MessageHandle);

/// One tenant at one priority. Clocks are in microseconds.
#[derive(Debug, Default)]
struct Turn {
    clock: f64,
    ready: BTreeSet<ReadyMessage>,
    is_in_line: bool,
    /// How many of its messages are published, and what they were charged together.
    out: u32,
    charged: f64,
}

#[derive(Debug, Default)]
struct TenantTurns {
    /// By priority, as far as it has had messages.
    turns: Vec<Turn>,
    calls: TenantCalls,
    /// It is in no line until [`Turns::wake`].
    is_waiting: bool,
    last_wait: Option<(Wait, Timestamp)>,
    /// Its runs were taken back because its calls hang.
    was_recalled: bool,
}

/// The tenants of one priority.
#[derive(Debug, Default)]
struct Line {
    /// Those that have ready messages and wait for nothing, by the bits of their clocks.
    tenants: BTreeSet<(u64, TenantHandle)>,
    present: f64,
    /// A tenant joins this far before the present, so that it goes before what the workers have
    /// claimed in advance. One at its cap would otherwise wait for that after each of its calls.
    head_start: f64,
    /// The clock that [`Turns::position`] counts from.
    origin: f64,
    /// The runs that are not known to be claimed: the clock of each, and a tenant for each of its
    /// messages that was published at a rate.
    runs: BTreeMap<RunOrder, (f64, Vec<TenantHandle>)>,
    /// The latest clock among those runs.
    latest: f64,
}

#[derive(Debug, Default)]
pub(in super::super) struct Turns {
    tenants: Vec<TenantTurns>,
    lines: [Line; Priority::LIMIT],
    /// The waiting tenants that something other than their own calls will wake.
    timers: BTreeSet<(Timestamp, TenantHandle)>,
    awaiting_slots: HashSet<TenantHandle>,
    awaiting_claim: HashSet<TenantHandle>,
    /// Those that were slow when they last published.
    slow: HashSet<TenantHandle>,
    slots: Slots,
    slot_count: u64,
    /// The sum of the weights of the tenants that have work.
    weight: f64,
    /// A moving average of the microseconds of all tenants' calls.
    usual_cost: f64,
    /// The tenant that last had work, and whether another has had some since the last step.
    last_active: Option<TenantHandle>,
    has_changed_tenant: bool,
    shared_until: Timestamp,
    last_step: Timestamp,
    /// What is published should be taken back, since some of it may no longer run.
    needs_recall: bool,
    /// How many probes were chosen at random.
    probes: u64,
}

impl Turns {
    pub fn new() -> Self {
        Self { usual_cost: LEAST_COST, weight: 1.0, ..Self::default() }
    }

    /// Forgets the ready messages and the runs, but not the clocks, or what is known of the calls.
    pub fn forget_messages(&mut self) {
        for tenant in &mut self.tenants {
            (tenant.is_waiting, tenant.calls.unclaimed) = (false, 0);
            for turn in &mut tenant.turns {
                (turn.ready, turn.is_in_line) = (BTreeSet::new(), false);
            }
        }
        for line in &mut self.lines {
            *line = Line { present: line.present, ..Line::default() };
        }
    }

    #[inline]
    pub fn offer(&mut self, table: &MessageTable, message: MessageHandle, priority: Priority) {
        let handle = table.tenant(message);
        self.note_active(handle);
        let tenant = self.tenant_mut(handle);
        if tenant.turns.len() <= priority.index() {
            tenant.turns.reserve_exact(priority.index() + 1 - tenant.turns.len());
            tenant.turns.resize_with(priority.index() + 1, Turn::default);
        }
        let ready = (age_rank(table, message), table.entry(message).offset, message);
        tenant.turns[priority.index()].ready.insert(ready);
        if !tenant.is_waiting {
            self.join_line(handle, priority.index());
        }
    }

    /// Notes that a published message has come back, with its outcome and the microseconds of its
    /// call if it had one.
    #[inline]
    pub fn came_back(
        &mut self,
        table: &MessageTable,
        message: MessageHandle,
        call: Option<(&Outcome, u32)>,
        now: Timestamp,
    ) {
        let (handle, mut cost) = (table.tenant(message), 0.0);
        let weight = f64::from(table.tenants[handle].limits.weight);
        self.tenant_mut(handle);
        let tenant = &mut self.tenants[handle as usize];
        if let Some((outcome, micros)) = call {
            let attempt = table.retry_state(message).map_or(1, |history| history.attempts + 1);
            cost = f64::from(micros).max(LEAST_COST);
            self.needs_recall |= tenant.calls.record((outcome, attempt, cost), now);
            tenant.calls.recent.record(outcome, || table.entry(message).offset, now);
            tenant.was_recalled = false;
            self.usual_cost += (cost - self.usual_cost) / 16.0;
        } else {
            tenant.calls.note_unstarted(&table.tenants[handle], now);
        }
        // It may have been published at the priority of a later message of its key.
        let own = table.get(message).priority.index();
        let is_out = |&level: &usize| tenant.turns.get(level).is_some_and(|turn| turn.out > 0);
        if let Some(level) = (0..=own).rev().chain(own..Priority::LIMIT).find(is_out) {
            let (turn, line) = (&mut tenant.turns[level], &mut self.lines[level]);
            let charged = turn.charged / f64::from(turn.out);
            (turn.out, turn.charged) = (turn.out - 1, turn.charged - charged);
            let clock = (turn.clock + (cost - charged) / weight).max(0.0);
            if turn.is_in_line && clock != turn.clock {
                line.tenants.remove(&(turn.clock.to_bits(), handle));
                line.tenants.insert((clock.to_bits(), handle));
            }
            turn.clock = clock;
            // The present moves even while the workers are claiming only newcomers' messages.
            line.present += cost / self.weight;
        }
        self.wake(handle);
    }

    pub fn recent_calls(&self, handle: TenantHandle) -> RecentCalls {
        self.tenants.get(handle as usize).map(|tenant| tenant.calls.recent).unwrap_or_default()
    }

    #[inline]
    fn tenant_mut(&mut self, handle: TenantHandle) -> &mut TenantTurns {
        if self.tenants.len() <= handle as usize {
            self.tenants.resize_with(handle as usize + 1, TenantTurns::default);
        }
        &mut self.tenants[handle as usize]
    }

    #[inline]
    fn note_active(&mut self, handle: TenantHandle) {
        self.has_changed_tenant |= self.last_active.replace(handle).is_some_and(|of| of != handle);
    }

    #[inline]
    fn join_line(&mut self, handle: TenantHandle, level: usize) {
        let (turn, line) =
            (&mut self.tenants[handle as usize].turns[level], &mut self.lines[level]);
        if !turn.is_in_line && !turn.ready.is_empty() {
            let first = line.tenants.first().map_or(f64::MAX, |&(clock, _)| f64::from_bits(clock));
            (turn.clock, turn.is_in_line) =
                (turn.clock.max((line.present - line.head_start).min(first)), true);
            line.tenants.insert((turn.clock.to_bits(), handle));
        }
    }

    /// Puts a waiting tenant back in its lines, where it is asked again when its turn comes.
    #[inline]
    fn wake(&mut self, handle: TenantHandle) {
        if let Some(tenant) = self.tenants.get_mut(handle as usize)
            && std::mem::take(&mut tenant.is_waiting)
        {
            (0..tenant.turns.len()).for_each(|level| self.join_line(handle, level));
        }
    }
}
