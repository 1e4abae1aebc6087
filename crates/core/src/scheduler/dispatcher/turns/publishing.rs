//! Chooses the tenants' next messages, and gives their runs a place in the lane.
//!
//! A chain is the staged messages of one key, which must run in order. A run is a list of messages
//! that is published for workers to claim, and a lane holds the runs of one priority.

use std::time::Duration;

use super::super::super::message_table::MessageTable;
use super::super::super::tenants::{TenantHandle, Tenants};
use super::super::runs::ChosenMessage;
use super::super::tenant_calls::{LEAST_COST, Slots, Wait};
use super::super::window::Window;
use super::super::{DispatchContext, choose};
use super::{TenantTurns, Turns};
use crate::{Priority, Probe, RunOrder, Timestamp};

/// The slots stay shared for this long after two tenants have had work together.
const SHARED_FOR: Duration = Duration::from_secs(30);
/// In microseconds, about twice the work that a worker claims in advance.
const HEAD_START: f64 = 50_000.0;
/// Slow tenants leave one in this many slots to the others, and at least one.
const SLOTS_PER_RESERVED: u64 = 12;
/// A chain is published only for this many microseconds of work. A worker runs it to its end before
/// it takes anything else, such as a newcomer's message.
const CHAIN_COST: f64 = 50_000.0;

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

        self.lines.iter_mut().for_each(|line| line.head_start = share * HEAD_START);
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
    pub(in super::super) fn observe(
        &mut self,
        priority: Priority,
        window: &Window,
        were_claimed: bool,
    ) {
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
    pub(in super::super) fn choose(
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
        let most = if is_at_a_rate || calls.is_probing() {
            1
        } else {
            (CHAIN_COST / cost).max(1.0) as u32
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

    pub(in super::super) fn note_run(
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
