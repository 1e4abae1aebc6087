//! Shares `max_staged` among the tenants.
//!
//! Each priority has a limit on what one tenant may have staged, chosen so that all tenants together
//! fill less than half of its account. The rest is free for the records of tenants without a backlog,
//! which are staged as they arrive. The ingestors set aside the records of a tenant at the limit, and
//! sweeps fetch for each tenant only what it has room for.
//!
//! An account is one priority's share of `max_staged`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::eviction::EvictionContext;
use super::index::{Allowances, PartitionIndex};
use super::message_table::MessageTable;
use super::tenants::{Tenant, TenantHandle, Tenants};
use crate::{Budget, Levels, Priority, Timestamp};

/// The hints name no more tenants than this.
const MAX_HINTED: usize = 256;
/// Choosing messages to set aside visits all that are staged, so it is not tried again at once.
const EVICTION_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct TenantRoom {
    /// By priority. It is zero until the first review.
    limits: [u64; Priority::LIMIT],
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
            self.limits[priority.index()] = even_limit(wanted.collect(), budget.share() / 5 * 2);
        }
        for &partition in &indexed {
            let index = &mut partitions[partition].index;
            let mut wanted = Levels::default();
            for (handle, priority, entries) in index.by_tenant() {
                if entries.awaiting_room > 0 && self.runs_low(&tenants[handle], priority) {
                    wanted.set(priority, true);
                }
            }
            for priority in cx.settings.rules.priorities() {
                index.set_wants_sweep(priority, wanted.contains(priority));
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
        for priority in cx.settings.rules.priorities().filter(|_| may_evict && !is_recent) {
            if budget.free(priority) < budget.share() / 3 {
                self.evict(cx, priority);
            }
        }
    }

    /// What one key may have staged, so that it leaves room for its tenant's other keys.
    pub fn key_limits(&self) -> [u64; Priority::LIMIT] {
        self.limits.map(|limit| limit / 8)
    }

    /// What a sweep of this partition may fetch for each tenant. `None` if it is not worth one yet.
    /// With `for_empty`, the tenants that have nothing staged get the sweep to themselves.
    pub fn allowances(
        &self,
        (tenants, index): (&Tenants, &PartitionIndex),
        priority: Priority,
        for_empty: bool,
    ) -> Option<Allowances> {
        // One without an entry that waits for room may have the next entry of another's key.
        let of_priority = index.by_tenant().filter(|(_, of, _)| *of == priority);
        let mut all =
            Vec::from_iter(of_priority.map(|(handle, _, of)| (handle, of.awaiting_room > 0)));
        all.retain(|&(handle, _)| self.room(&tenants[handle], priority) > 0);
        let is_empty = |&(handle, _): &(TenantHandle, bool)| used(&tenants[handle], priority) == 0;
        if for_empty && all.iter().any(|of| of.1 && is_empty(of)) {
            all.retain(is_empty);
        }
        let allowance =
            |&(handle, _): &(_, _)| (handle, self.room(&tenants[handle], priority) as i64);
        let is_due =
            all.iter().any(|&(handle, waits)| waits && self.runs_low(&tenants[handle], priority));
        is_due.then(|| all.iter().map(allowance).collect())
    }

    /// A tenant whose messages all wait for a few keys gets a little more, for its other keys.
    fn room(&self, tenant: &Tenant, priority: Priority) -> u64 {
        let limit = self.limits[priority.index()].max(1);
        let extra = if tenant.levels[priority.index()].ready == 0 { limit / 4 } else { 0 };
        (limit + extra).saturating_sub(used(tenant, priority)) * u64::from(!tenant.is_paused)
    }

    fn runs_low(&self, tenant: &Tenant, priority: Priority) -> bool {
        let room = self.room(tenant, priority);
        room > 0 && (room >= used(tenant, priority) || tenant.levels[priority.index()].ready == 0)
    }

    /// Sets aside the newest messages of the tenants that are far beyond the limit.
    fn evict(&mut self, cx: &mut EvictionContext<'_>, priority: Priority) {
        let (limit, table) = (self.limits[priority.index()], &*cx.table);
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
