//! Makes room in Redis by setting staged messages aside, which drops their payloads.
//!
//! Two kinds of message lose their payload: those that are parked beyond `max_parked`, and those far
//! back in a key's order while the workers have too few keys to work on. A plain backlog loses
//! none, and so is read from Kafka only once.
//!
//! A chain is the staged messages of one key, which must run in order. An account is one priority's
//! share of `max_staged`.

use std::cmp::Reverse;
use std::time::Duration;

use super::batch_storage::{BatchStorage, Load};
use super::key_order::KeyOrder;
use super::message_state::MessageState;
use super::message_table::{BatchHandle, MessageHandle, MessageTable};
use super::partitions::PartitionHandle;
use crate::intake::DUE_SOON;
use crate::{Budget, Disposition, IndexPage, Order, Priority, SchedulerSettings, Timestamp};

/// How often the budgets are looked at while they are half used and messages move.
const INTERVAL: Duration = Duration::from_millis(20);
/// Choosing among parked messages visits them all, so it is not tried again at once.
const PARKED_INTERVAL: Duration = Duration::from_millis(200);
/// A partition is short of keys if it has this many times fewer to work on than the average.
const FEWER_KEYS: u64 = 8;

/// The parts of the scheduler that setting a message aside involves.
pub(super) struct EvictionContext<'a> {
    pub table: &'a mut MessageTable,
    pub keys: &'a mut KeyOrder,
    pub storage: &'a BatchStorage,
    /// See [`super::tenant_room::TenantRoom::key_limits`].
    pub tenant_key_limits: Option<[u64; Priority::LIMIT]>,
    pub settings: &'a SchedulerSettings,
    pub now: Timestamp,
}

#[derive(Debug, Default)]
pub(super) struct Eviction {
    /// How many calls the workers can have open at once.
    slots: u64,
    /// Something has changed since the budgets were last looked at.
    is_due: bool,
    looked_at: Timestamp,
    looked_at_parked: Timestamp,
    /// When the scheduler was loaded, for one lease after that if it found batches. Kafka may have
    /// deleted their records, and the committer needs that time to say so.
    found_batches_at: Option<Timestamp>,
}

impl Eviction {
    pub fn new(found_batches_at: Option<Timestamp>) -> Self {
        Self { found_batches_at, ..Self::default() }
    }

    /// Whether no payload may be dropped yet.
    pub fn is_waiting(&self) -> bool {
        self.found_batches_at.is_some()
    }

    pub fn set_slots(&mut self, slots: u64) {
        self.is_due |= std::mem::replace(&mut self.slots, slots) != slots;
    }

    pub fn note_changes(&mut self) {
        self.is_due = true;
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.is_due.then(|| self.looked_at + INTERVAL)
    }

    /// Whether the budgets need looking at, which they do not for most queues.
    pub fn is_needed(table: &MessageTable, storage: &BatchStorage, of: &SchedulerSettings) -> bool {
        let least = (of.limits.staged / of.rules.levels.len() as u64).min(of.limits.parked);
        of.limits.index > 0 && (storage.total_bytes() >= least / 2 || table.partitions.has_index())
    }

    /// With `all_keys_wait`, as after a loss of Redis, reading on would find nothing that may run.
    pub fn run(&mut self, cx: &mut EvictionContext<'_>, all_keys_wait: bool) {
        let now = cx.now;
        let has_passed = |then: Timestamp, interval| !(then..then + interval).contains(&now);
        if !self.is_due || !has_passed(self.looked_at, INTERVAL) {
            return;
        }
        self.found_batches_at.take_if(|loaded| has_passed(*loaded, cx.settings.lease));
        (self.is_due, self.looked_at) = (self.is_waiting(), now);
        if self.is_waiting() {
            return;
        }
        let limits = cx.settings.limits;
        if cx.storage.parked_bytes() > limits.parked {
            if has_passed(self.looked_at_parked, PARKED_INTERVAL) {
                self.looked_at_parked = now;
                cx.evict_parked(limits.parked - limits.parked / 8, now + DUE_SOON);
            } else {
                self.is_due = true;
            }
        }
        // While batches wait to be copied, their sizes do not yet show what was set aside before.
        if cx.storage.next_deadline().is_some_and(|copy| copy <= now) {
            self.is_due = true;
        } else if !all_keys_wait {
            let budget = cx.storage.budget(cx.table, cx.settings);
            cx.settings
                .rules
                .priorities()
                .for_each(|account| self.limit_keys(cx, &budget, account));
        }
    }

    /// Halves what one key may have staged in each partition that takes up room and has too few keys
    /// to work on, and doubles it again in the others.
    fn limit_keys(&self, cx: &mut EvictionContext<'_>, budget: &Budget, account: Priority) {
        let loads = Vec::from_iter(cx.storage.loads(account, &cx.settings.rules));
        let all_runnable: u64 = loads.iter().map(|(_, load)| load.runnable).sum();
        let (sharing, largest) = (loads.len() as u64, cx.largest_key_limit(budget, account));
        for &(partition, Load { staged_bytes, unfinished, runnable, .. }) in &loads {
            let has_few_keys = cx.settings.order != Order::Partition
                && (all_runnable < self.slots || runnable * sharing * FEWER_KEYS < all_runnable);
            let is_stuck = unfinished > 2 * runnable && (runnable == 0 || has_few_keys);
            let (state, fair_part) =
                (&mut cx.table.partitions[partition], budget.share() / (2 * sharing));
            let lacks_room = budget.is_full(account)
                || !budget.has_ample_room(&state.position.partition, account);
            if is_stuck && lacks_room && staged_bytes > fair_part {
                let limit =
                    (cx.keys.longest(partition).min(state.index.key_limit) / 2).clamp(1, largest);
                state.index.key_limit = limit;
                cx.shorten_chains(partition, limit);
            } else if !lacks_room && (!is_stuck || staged_bytes < fair_part / 4) {
                state.index.key_limit = state.index.key_limit.saturating_mul(2).min(largest);
            }
        }
    }
}

impl EvictionContext<'_> {
    /// The most that one key may ever have staged through sweeps.
    pub fn largest_key_limit(&self, budget: &Budget, account: Priority) -> u64 {
        self.tenant_key_limits.map_or(budget.share() / 4, |limits| limits[account.index()]).max(1)
    }

    /// Sets parked batches aside, those that wait longest first, until they take no more than
    /// `target` bytes. It leaves those that may go on by `needed_by`.
    pub fn evict_parked(&mut self, target: u64, needed_by: Timestamp) {
        let mut excess = self.storage.parked_bytes().saturating_sub(target);
        if excess == 0 {
            return;
        }
        let table = &*self.table;
        let batches = table.partitions.handles().flat_map(|partition| table.batches_of(partition));
        let is_parked = |&handle: &BatchHandle| {
            let batch = table.batch(handle);
            batch.charge.parked
                && !table.partitions[batch.partition].only_in_redis.contains(batch.last_offset())
        };
        let ranked = |batch| Some((self.needed_at(batch)?, table.batch(batch).first_offset, batch));
        let mut ranked = Vec::from_iter(batches.filter(is_parked).filter_map(ranked));
        ranked.retain(|(time, ..)| *time > needed_by);
        ranked.sort_unstable_by_key(|&rank| Reverse(rank));
        let mut room = self.index_room();
        for (.., batch) in ranked {
            if excess == 0 || room == 0 {
                break;
            }
            excess = excess.saturating_sub(self.table.batch(batch).charge.bytes);
            for message in Vec::from_iter(self.table.messages_of(batch)).into_iter().rev() {
                self.evict_with_later_ones(message, &mut room);
            }
        }
    }

    /// Sets a message aside, and the later ones of its key. `room` is what is left of `max_index`.
    pub fn evict_with_later_ones(&mut self, message: MessageHandle, room: &mut u64) {
        let offset = self.table.entry(message).offset;
        let tail = match self.table.get(message).chain {
            Some(chain) => self.keys.tail(self.table, chain, |at, _| at >= offset),
            None => vec![message],
        };
        self.evict_all(tail, room);
    }

    /// Sets aside the staged messages of a partition that wait for entries of the index which no
    /// sweep is fetching.
    pub fn evict_waiting(&mut self, partition: PartitionHandle) {
        let table = &*self.table;
        let messages = table.batches_of(partition).flat_map(|batch| table.messages_of(batch));
        let mut waiting = Vec::from_iter(messages.filter(|&of| table.waits_for_index(of)));
        waiting.reverse();
        self.evict_all(waiting, &mut { u64::MAX });
    }

    /// Sets aside what each of a partition's keys has staged beyond `limit` bytes.
    fn shorten_chains(&mut self, partition: PartitionHandle, limit: u64) {
        let mut room = self.index_room();
        for chain in self.keys.longer_than(partition, limit) {
            let tail = self.keys.tail(self.table, chain, |_, bytes_before| bytes_before >= limit);
            self.evict_all(tail, &mut room);
        }
    }

    fn evict_all(&mut self, messages: Vec<MessageHandle>, room: &mut u64) {
        for message in messages {
            let is_given_up =
                matches!(self.table.disposition_and_due(message).0, Disposition::DeadLetter(_));
            let state = self.table.state(message);
            let partition = &self.table.partitions[self.table.batch(message.batch).partition];
            let needs_payload =
                is_given_up || partition.only_in_redis.contains(self.table.entry(message).offset);
            if *room > 0 && !needs_payload && !state.is_in_run() && state != MessageState::Finished
            {
                let error = self.table.retry_state(message).map_or(0, |of| 32 + of.error.len());
                *room = room.saturating_sub(IndexPage::ENTRY_BYTES + error as u64);
                self.keys.remove(self.table, message);
                self.table.set_aside(message, self.now);
            }
        }
    }

    pub fn index_room(&self) -> u64 {
        self.settings.limits.index.saturating_sub(self.table.partitions.index_bytes)
    }

    /// When the first message of a parked batch may go on. A held message counts as needed soon, so
    /// that it is the last to lose the payload that an operator will want to see.
    fn needed_at(&self, batch: BatchHandle) -> Option<Timestamp> {
        let table = &*self.table;
        let needed_at = |message| match (table.state(message), table.get(message).chain) {
            (MessageState::Held, _) => Some(self.now + 2 * DUE_SOON),
            (MessageState::BehindParked, Some(chain)) => {
                let first = table.parked_until(self.keys.first(chain));
                first.max(Some(table.entry(message).due))
            }
            _ => table.parked_until(message),
        };
        table.messages_of(batch).map(needed_at).min().flatten()
    }
}
