//! Gives each tenant its share of the handler time, within each priority.
//!
//! A tenant has a *clock* for each priority, which its calls advance by their time divided by its
//! weight. The tenant with the earliest clock is published next. A message is charged its expected
//! time when it is published, and the difference when it comes back. A tenant that has had nothing
//! to run starts at the *present*, the clock that the workers have reached, and so saves nothing up.
//!
//! A chain is the staged messages of one key, which must run in order. A run is a list of messages
//! that is published for workers to claim, and a lane holds the runs of one priority.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashSet;

use super::super::message_table::{MessageHandle, MessageTable};
use super::super::retry::RecentCalls;
use super::super::tenants::{Tenant, TenantHandle, Tenants};
use super::ready::age_rank;
use super::runs::ChosenMessage;
use super::tenant_calls::{LEAST_COST, Slots, TenantCalls, Wait};
use super::window::Window;
use super::{DispatchContext, choose};
use crate::{HeldBack, Offset, Outcome, Priority, Probe, RunOrder, Timestamp};

/// The slots stay shared for this long after two tenants have had work together.
const SHARED_FOR: Duration = Duration::from_secs(30);
/// Slow tenants leave one in this many slots to the others, and at least one.
const SLOTS_PER_RESERVED: u64 = 12;
/// While the slots are shared, a chain is published only for this many microseconds of work. A
/// worker runs it to its end before it takes anything else.
const CHAIN_COST: f64 = 50_000.0;
/// For how long `status` still names what a tenant last had to wait for.
const WAIT_SHOWN_FOR: Duration = Duration::from_millis(500);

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

/// Messages coming and going.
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
            (turn.clock, turn.is_in_line) = (turn.clock.max(line.present.min(first)), true);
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

/// Publishing.
impl Turns {
    pub fn set_slots(&mut self, slots: u64) {
        self.slot_count = slots;
    }

    /// Wakes the tenants whose wait may be over. Returns whether all runs should be taken back.
    pub fn begin_step(
        &mut self,
        tenants: &Tenants,
        has_unknown_calls: bool,
        now: Timestamp,
    ) -> bool {
        if std::mem::take(&mut self.has_changed_tenant) || self.shared_until > now + SHARED_FOR {
            self.shared_until = now + SHARED_FOR;
        }
        let reserved = (self.slot_count / SLOTS_PER_RESERVED).max(1);
        let (for_slow, mut of_slow) = (self.slot_count.saturating_sub(reserved).max(1), 0);
        let mut ended = Vec::new();
        for &handle in &self.slow {
            let tenant = tenants.get(handle).zip(self.tenants.get(handle as usize));
            match tenant.filter(|(of, turns)| of.published > 0 && turns.calls.is_slow(of, now)) {
                _ if of_slow >= for_slow => break,
                Some((tenant, _)) => of_slow += u64::from(tenant.published),
                None => ended.push(handle),
            }
        }
        ended.iter().for_each(|handle| _ = self.slow.remove(handle));
        let (share, is_shared) = (for_slow as f64 / self.weight, now < self.shared_until);
        let slots = Slots { for_slow, of_slow, share, is_shared, has_unknown_calls };

        let mut woken = Vec::new();
        let was_set_back = now < std::mem::replace(&mut self.last_step, now);
        let had_unknown_calls = std::mem::replace(&mut self.slots, slots).has_unknown_calls;
        if was_set_back || (had_unknown_calls && !has_unknown_calls) {
            woken.extend(0..self.tenants.len() as TenantHandle);
        }
        if of_slow < for_slow || !is_shared {
            woken.extend(std::mem::take(&mut self.awaiting_slots));
        }
        while let Some(&(_, handle)) = self.timers.first().filter(|(time, _)| *time <= now) {
            self.timers.pop_first();
            woken.push(handle);
        }
        woken.into_iter().for_each(|handle| self.wake(handle));
        std::mem::take(&mut self.needs_recall)
    }

    /// Takes note of the runs that have left a priority's window. If they were claimed, the present
    /// has reached their clocks.
    pub(super) fn observe(&mut self, priority: Priority, window: &Window, were_claimed: bool) {
        let (line, mut woken) = (&mut self.lines[priority.index()], Vec::new());
        for (_, (clock, at_a_rate)) in line.runs.extract_if(.., |run, _| !window.holds(run)) {
            line.present = line.present.max(if were_claimed { clock } else { 0.0 });
            woken.extend(at_a_rate);
        }
        line.latest = line.runs.values().map(|(clock, _)| *clock).fold(0.0, f64::max);
        for handle in woken {
            if let Some(tenant) = self.tenants.get_mut(handle as usize) {
                tenant.calls.unclaimed = tenant.calls.unclaimed.saturating_sub(1);
            }
            if self.awaiting_claim.remove(&handle) {
                self.wake(handle);
            }
        }
    }

    /// Whether the next tenant's turn comes before that of some run in the lane. `None` if no tenant
    /// has a message that may be published.
    pub fn is_next_early(&self, priority: Priority) -> Option<bool> {
        let line = &self.lines[priority.index()];
        line.tenants.first().map(|&(clock, _)| f64::from_bits(clock) < line.latest)
    }

    /// Whether a tenant waits to hear how far the workers have claimed.
    pub fn awaits_claim(&self) -> bool {
        !self.awaiting_claim.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        let unshared = (!self.awaiting_slots.is_empty()).then_some(self.shared_until);
        self.timers.first().map(|(time, _)| *time).into_iter().chain(unshared).min()
    }

    /// Chooses chains by their tenants' turns, and marks them as published: `room` of them, or
    /// `early_room` while their turn comes before that of a run in the lane.
    pub(super) fn choose(
        &mut self,
        cx: &mut DispatchContext<'_>,
        priority: Priority,
        (room, early_room): (usize, usize),
        now: Timestamp,
    ) -> Vec<ChosenMessage> {
        let (level, mut chosen) = (priority.index(), Vec::new());
        // Quick calls are chosen several at a time, so that the line is not sorted for each.
        let at_once = (room / (2 * self.lines[level].tenants.len().max(1))).clamp(1, 32);
        while let Some(is_early) = self.is_next_early(priority)
            && let room = if is_early { early_room } else { room }
            && chosen.len() < room
        {
            let (clock, handle) = self.lines[level].tenants.pop_first().expect("one is next");
            let until = f64::from_bits(clock) + (at_once as f64 - 0.5) * LEAST_COST;
            let most = room.min(chosen.len() + at_once);
            self.note_active(handle);
            self.tenants[handle as usize].turns[level].is_in_line = false;
            let wait = loop {
                let turn = &self.tenants[handle as usize].turns[level];
                if turn.ready.is_empty() || turn.clock > until || chosen.len() >= most {
                    break None;
                }
                if let Err(wait) = self.choose_one(cx, (handle, priority), &mut chosen, now) {
                    break Some(wait);
                }
            };
            let tenant = &mut self.tenants[handle as usize];
            let turn = &mut tenant.turns[level];
            match wait {
                None if turn.ready.is_empty() => {}
                None => {
                    turn.is_in_line = true;
                    self.lines[level].tenants.insert((turn.clock.to_bits(), handle));
                }
                Some(wait) => {
                    (tenant.is_waiting, tenant.last_wait) = (true, Some((wait, now)));
                    match wait {
                        Wait::Rate(at) | Wait::Probe(Some(at)) => self.timers.insert((at, handle)),
                        Wait::Claim => self.awaiting_claim.insert(handle),
                        Wait::Slots => self.awaiting_slots.insert(handle),
                        Wait::Cap | Wait::Probe(None) => false,
                    };
                }
            }
        }
        chosen
    }

    /// Takes one of a tenant's ready messages, and adds it to `chosen` unless it is no longer ready.
    #[inline]
    fn choose_one(
        &mut self,
        cx: &mut DispatchContext<'_>,
        (handle, priority): (TenantHandle, Priority),
        chosen: &mut Vec<ChosenMessage>,
        now: Timestamp,
    ) -> Result<(), Wait> {
        let TenantTurns { turns, calls, .. } = &mut self.tenants[handle as usize];
        let (turn, tenants) = (&mut turns[priority.index()], &cx.table.tenants);
        let tenant = &tenants[handle];
        let ready = match calls.admit(tenant, (&self.slots, tenants.published), now)? {
            Probe::Oldest => turn.ready.pop_first(),
            Probe::Newest => turn.ready.pop_last(),
            Probe::Random => {
                self.probes += 1;
                let place = fastrand::Rng::with_seed(self.probes).usize(..turn.ready.len());
                turn.ready.iter().nth(place).copied().and_then(|of| turn.ready.take(&of))
            }
        };
        let (rank, _, message) = ready.expect("the caller has seen one");
        // Its handle may have gone to another tenant's message since.
        if cx.table.state_if_present(message).is_none() || cx.table.tenant(message) != handle {
            return Ok(());
        }
        let cost = calls.expected_cost(tenant, self.usual_cost, now);
        let is_at_a_rate = calls.rate(tenant, now).is_some();
        let most = match self.slots.is_shared {
            _ if is_at_a_rate || calls.is_probing() => 1,
            true => (CHAIN_COST / cost).max(1.0) as u32,
            false => u32::MAX,
        };
        let count = choose(cx, chosen, (rank, message), (priority, most));
        let Some(last) = chosen.last_mut().filter(|_| count > 0) else { return Ok(()) };
        (last.clock, last.is_at_a_rate) = (turn.clock, is_at_a_rate);
        let (tenant, charge) = (&cx.table.tenants[handle], cost * count as f64);
        (turn.out, turn.charged) = (turn.out + count as u32, turn.charged + charge);
        turn.clock += charge / f64::from(tenant.limits.weight);
        calls.note_published(tenant, now);
        if calls.is_slow(tenant, now) {
            self.slow.insert(handle);
            self.slots.of_slow += 1;
        }
        Ok(())
    }

    /// Where in its lane a run belongs that starts at this clock.
    pub fn position(&mut self, priority: Priority, clock: f64) -> u64 {
        // Clocks may lie a little before the present.
        const HEADROOM: f64 = (1_u64 << 36) as f64;
        let line = &mut self.lines[priority.index()];
        if line.runs.is_empty() {
            line.origin = line.present;
        }
        // An empty lane lets the positions count from the present again.
        self.needs_recall |= line.present - line.origin > (RunOrder::POSITION_LIMIT / 2) as f64;
        ((clock - line.origin + HEADROOM) as u64).min(RunOrder::POSITION_LIMIT - 1)
    }

    pub(super) fn note_run(
        &mut self,
        table: &MessageTable,
        (priority, run): (Priority, RunOrder),
        chains: &[ChosenMessage],
    ) {
        let (line, clock) = (&mut self.lines[priority.index()], chains[0].clock);
        let at_a_rate =
            chains.iter().filter(|of| of.is_at_a_rate).map(|of| table.tenant(of.message));
        line.runs.entry(run).or_insert((clock, Vec::new())).1.extend(at_a_rate);
        line.latest = line.latest.max(clock);
    }

    pub fn is_shared(&self) -> bool {
        self.slots.is_shared
    }
}

/// What the regular review of all tenants asks.
impl Turns {
    pub fn set_active_weight(&mut self, weight: u64) {
        self.weight = weight.max(1) as f64;
    }

    /// Has the runs taken back, once, of a tenant whose calls have begun to hang. They would
    /// otherwise fill each slot that the other tenants free.
    pub fn check_for_hanging(&mut self, (handle, tenant): (TenantHandle, &Tenant), now: Timestamp) {
        let share = self.slots.share * f64::from(tenant.limits.weight);
        if let Some(turns) = self.tenants.get_mut(handle as usize)
            && self.slots.is_shared
            && turns.calls.hangs(tenant, now)
        {
            self.slow.insert(handle);
            let has_too_many = f64::from(tenant.published) > share.ceil();
            self.needs_recall |= has_too_many && !std::mem::replace(&mut turns.was_recalled, true);
        }
    }

    pub fn usable_slots(
        &self,
        (handle, tenant): (TenantHandle, &Tenant),
        messages: u64,
        now: Timestamp,
    ) -> f64 {
        match self.tenants.get(handle as usize) {
            Some(turns) => turns.calls.usable_slots(tenant, messages, now),
            None => TenantCalls::default().usable_slots(tenant, messages, now),
        }
    }

    pub fn is_waiting(&self, handle: TenantHandle) -> bool {
        self.tenants.get(handle as usize).is_some_and(|tenant| tenant.is_waiting)
    }

    pub fn is_probing(&self, handle: TenantHandle) -> bool {
        self.tenants.get(handle as usize).is_some_and(|tenant| tenant.calls.is_probing())
    }

    /// Why a tenant is backed off, if it is.
    pub fn trouble(&self, handle: TenantHandle, now: Timestamp) -> Option<HeldBack> {
        self.tenants.get(handle as usize)?.calls.trouble(now)
    }

    /// Which of its limits a tenant's ready messages wait for.
    pub fn limit_reached(&self, handle: TenantHandle, now: Timestamp) -> Option<HeldBack> {
        let tenant = self.tenants.get(handle as usize)?;
        let is_recent =
            |&(_, then): &(_, Timestamp)| tenant.is_waiting || now < then + WAIT_SHOWN_FOR;
        match tenant.last_wait.filter(is_recent)?.0 {
            Wait::Cap => Some(HeldBack::Concurrency),
            Wait::Rate(_) => Some(HeldBack::RateLimit),
            Wait::Slots => Some(HeldBack::SlowCalls),
            Wait::Claim | Wait::Probe(_) => None,
        }
    }

    /// When the oldest of a tenant's ready messages was staged.
    pub fn waiting_since(&self, handle: TenantHandle) -> Option<Timestamp> {
        let turns = &self.tenants.get(handle as usize)?.turns;
        turns.iter().filter_map(|turn| turn.ready.first()).map(|of| Timestamp(of.0)).min()
    }

    /// Forgets a tenant that has no unfinished message, and returns whether that was possible.
    pub fn forget(&mut self, (handle, tenant): (TenantHandle, &Tenant), now: Timestamp) -> bool {
        let Some(turns) = self.tenants.get_mut(handle as usize) else { return true };
        if turns.calls.must_be_kept(tenant, now) {
            return false;
        }
        for (turn, line) in std::mem::take(turns).turns.iter().zip(&mut self.lines) {
            line.tenants.remove(&(turn.clock.to_bits(), handle));
        }
        for waiting in [&mut self.slow, &mut self.awaiting_slots, &mut self.awaiting_claim] {
            waiting.remove(&handle);
        }
        self.last_active.take_if(|last| *last == handle);
        true
    }

    /// Gives back the memory of the handles from this one on, which are all forgotten.
    pub fn shrink_to(&mut self, handle_limit: usize) {
        self.tenants.truncate(handle_limit);
        self.tenants.shrink_to(2 * handle_limit);
        self.slow.shrink_to(2 * self.slow.len());
    }
}
