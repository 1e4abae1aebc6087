//! Shares `max_staged` among the tenants.
//!
//! Each priority has a limit on what one tenant may have staged, chosen so that all tenants together
//! fill less than half of its account. The rest is free for the records of tenants without a backlog,
//! which are staged as they arrive. The ingestors set aside the records of a tenant at the limit, and
//! sweeps fetch for each tenant only what it has room for.
//!
//! With hundreds of such tenants that limit is only a few messages each. Their next ones then lie so
//! far apart that Kafka would be read many times over. So in such a *crowded* account, sweeps take all
//! tenants' entries as they come, up to a larger limit and until half of the account is used.
//!
//! An account is one priority's share of `max_staged`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::eviction::EvictionContext;
use super::index::PartitionIndex;
use super::message_table::{MessageHandle, MessageTable};
use super::tenants::{Tenant, TenantHandle, Tenants};
use crate::{Budget, Levels, Priority, Timestamp};

/// The hints name no more tenants than this.
const MAX_HINTED: usize = 256;
/// In a crowded account, one tenant may have this part of it.
const CROWDED_PARTS: u64 = 512;
/// A crowded account has messages set aside only once it has been nearly full for this long.
const CROWDED_FULL_FOR: Duration = Duration::from_secs(1);
/// Choosing messages to set aside visits all that are staged, so it is not tried again at once.
const EVICTION_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct TenantRoom {
    /// By priority: the limit that would share the account evenly, and the one that applies, which is
    /// higher if the account is crowded. Both are zero until the first review.
    even_limits: [u64; Priority::LIMIT],
    limits: [u64; Priority::LIMIT],
    full_since: [Option<Timestamp>; Priority::LIMIT],
    /// See [`crate::Hints::tenants`].
    pub hinted: Option<BTreeMap<String, Levels>>,
    evicted_at: Timestamp,
}

impl TenantRoom {
    /// Works out the limits again, and asks for sweeps where tenants have room.
    pub fn review(&mut self, cx: &mut EvictionContext<'_>, budget: &Budget, may_evict: bool) {
        let MessageTable { tenants, partitions, .. } = &mut *cx.table;
        let indexed = Vec::from_iter(partitions.indexed());
        let mut has_entries = vec![false; tenants.handle_limit()];
        for priority in cx.settings.rules.priorities() {
            let mut wanted = vec![0; tenants.handle_limit()];
            tenants.iter_mut().for_each(|tenant| tenant.levels[priority.index()].coming_bytes = 0);
            let all = indexed.iter().flat_map(|&partition| partitions[partition].index.by_tenant());
            for (handle, _, entries) in all.filter(|(_, urgency, _)| *urgency == priority) {
                let coming = &mut tenants[handle].levels[priority.index()].coming_bytes;
                *coming = coming.saturating_add(entries.bytes_in_sweeps);
                wanted[handle as usize] += entries.bytes;
                has_entries[handle as usize] = true;
            }
            let wanted =
                tenants.iter().filter(|(_, tenant)| !tenant.is_paused).map(|(handle, of)| {
                    wanted[handle as usize] + of.levels[priority.index()].staged_bytes
                });
            let even = even_limit(wanted.collect(), budget.share() / 5 * 2);
            self.even_limits[priority.index()] = even;
            self.limits[priority.index()] = even.max(budget.share() / CROWDED_PARTS);
        }
        for &partition in &indexed {
            let index = &mut partitions[partition].index;
            for priority in cx.settings.rules.priorities() {
                index.set_wants_sweep(priority, self.wants_sweep((tenants, index), priority));
            }
        }

        let hint = |(handle, tenant): (TenantHandle, &Tenant)| {
            let is_full = |priority: Priority| {
                let limit = self.limits[priority.index()];
                tenant.is_paused
                    || (limit > 0 && tenant.levels[priority.index()].staged_bytes >= limit)
            };
            let full = Levels::matching(is_full);
            (has_entries[handle as usize] || full.0 != 0).then(|| (tenant.name.to_string(), full))
        };
        let hinted = BTreeMap::from_iter(tenants.iter().filter_map(hint).take(MAX_HINTED + 1));
        self.hinted =
            (hinted.len() <= MAX_HINTED && cx.settings.limits.index > 0).then_some(hinted);

        let is_recent = (self.evicted_at..self.evicted_at + EVICTION_INTERVAL).contains(&cx.now);
        for priority in cx.settings.rules.priorities() {
            let (is_crowded, full_since) =
                (self.is_crowded(priority), &mut self.full_since[priority.index()]);
            let is_full = budget.free(priority) < budget.share() / 3;
            *full_since = is_full.then(|| full_since.map_or(cx.now, |since| since.min(cx.now)));
            let is_due = |since| !is_crowded || cx.now >= since + CROWDED_FULL_FOR;
            if may_evict && !is_recent && full_since.is_some_and(is_due) {
                self.evict(cx, priority);
            }
        }
    }

    /// Whether a message that has just been read must be set aside behind its tenant's backlog. The
    /// ingestors leave that to the prioritizer when there are too many tenants to name in the hints.
    #[inline]
    pub fn would_overtake(&self, table: &MessageTable, message: MessageHandle) -> bool {
        table.tenants.is_used() && self.hinted.is_none() && {
            let index = &table.partitions[table.batch(message.batch).partition].index;
            !index.is_empty()
                && index.has_awaiting_room(table.tenant(message), table.get(message).priority)
        }
    }

    pub fn is_crowded(&self, priority: Priority) -> bool {
        self.limits[priority.index()] > self.even_limits[priority.index()]
    }

    /// What one key may have staged, so that it leaves room for its tenant's other keys.
    pub fn key_limits(&self) -> [u64; Priority::LIMIT] {
        self.limits.map(|limit| limit / 8)
    }

    /// Whether a partition has entries for a tenant that has little enough staged to be worth a sweep.
    pub fn wants_sweep(
        &self,
        (tenants, index): (&Tenants, &PartitionIndex),
        priority: Priority,
    ) -> bool {
        waiting(tenants, index, priority).any(|tenant| {
            let room = self.room(tenant, priority);
            room > 0
                && (room >= used(tenant, priority) || tenant.levels[priority.index()].ready == 0)
        })
    }

    /// Whether it has entries for a tenant that has nothing staged.
    pub fn has_empty_tenant(
        &self,
        (tenants, index): (&Tenants, &PartitionIndex),
        priority: Priority,
    ) -> bool {
        waiting(tenants, index, priority).any(|tenant| self.room_if_empty(tenant, priority) > 0)
    }

    /// What a sweep may fetch for a tenant. One whose messages all wait for a few keys gets a little
    /// more, for its other keys.
    #[inline]
    pub fn room(&self, tenant: &Tenant, priority: Priority) -> u64 {
        let limit = self.limits[priority.index()].max(1);
        let extra = if tenant.levels[priority.index()].ready == 0 { limit / 4 } else { 0 };
        (limit + extra).saturating_sub(used(tenant, priority)) * u64::from(!tenant.is_paused)
    }

    /// The same for a sweep that is only for the tenants with nothing staged.
    #[inline]
    pub fn room_if_empty(&self, tenant: &Tenant, priority: Priority) -> u64 {
        let is_empty = used(tenant, priority) == 0 && !tenant.is_paused;
        self.even_limits[priority.index()].max(1) * u64::from(is_empty)
    }

    /// Sets aside the newest messages of the tenants that are far beyond the limit.
    fn evict(&mut self, cx: &mut EvictionContext<'_>, priority: Priority) {
        let (limit, table) = (self.even_limits[priority.index()], &*cx.table);
        let staged = |tenant: &Tenant| tenant.levels[priority.index()].staged_bytes;
        let mut is_beyond = vec![false; table.tenants.handle_limit()];
        for (handle, tenant) in table.tenants.iter() {
            is_beyond[handle as usize] = staged(tenant) > limit + limit / 2;
        }
        if !is_beyond.contains(&true) {
            return;
        }
        self.evicted_at = cx.now;
        let batches = table.partitions.handles().flat_map(|partition| table.batches_of(partition));
        let mut batches = Vec::from_iter(batches);
        batches
            .sort_by_key(|&of| Reverse((table.batch(of).queued_at, table.batch(of).first_offset)));
        let mut room = cx.index_room();
        for batch in batches {
            for message in Vec::from_iter(cx.table.messages_of(batch)).into_iter().rev() {
                let (handle, tracked) = (cx.table.tenant(message), *cx.table.get(message));
                // What an urgent message waits for stays, and so does each tenant's last message.
                if is_beyond[handle as usize]
                    && tracked.priority == priority
                    && tracked.state.waits_only_for_key()
                    && !tracked.state.is_parked()
                    && tracked.chain.is_none_or(|chain| cx.keys.priority(chain) == priority)
                    && staged(&cx.table.tenants[handle]) > limit + 2 * u64::from(tracked.bytes)
                {
                    cx.evict_with_later_ones(message, &mut room);
                }
            }
        }
    }
}

/// The tenants that have entries which wait only for room.
fn waiting<'a>(
    tenants: &'a Tenants,
    index: &'a PartitionIndex,
    priority: Priority,
) -> impl Iterator<Item = &'a Tenant> {
    let waiting = index
        .by_tenant()
        .filter(move |(_, of, entries)| *of == priority && entries.awaiting_room > 0);
    waiting.map(|(handle, ..)| &tenants[handle])
}

#[inline]
fn used(tenant: &Tenant, priority: Priority) -> u64 {
    let level = &tenant.levels[priority.index()];
    level.staged_bytes + u64::from(level.coming_bytes)
}

/// The limit under which tenants that want these amounts get `total` together.
fn even_limit(mut wanted: Vec<u64>, total: u64) -> u64 {
    if wanted.iter().sum::<u64>() <= total {
        return total.max(1);
    }
    wanted.sort_unstable();
    let mut left = total;
    for (served, &amount) in wanted.iter().enumerate() {
        let even = left / (wanted.len() - served) as u64;
        if amount > even {
            return even.max(1);
        }
        left -= amount;
    }
    unreachable!("they want more than the total")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_small_tenants_leave_is_shared_by_the_large_ones() {
        assert_eq!(even_limit(vec![10, 0, 20], 100), 100);
        assert_eq!(even_limit(vec![5_000, 10, 0, 60], 100), 45);
        assert_eq!(even_limit(vec![9; 1_000], 100), 1);
    }
}
