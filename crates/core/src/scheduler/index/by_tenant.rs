//! Counts a partition's entries by tenant, so that a sweep can be chosen for the tenants that have
//! room without reading through the entries of the others.

use foldhash::HashMap;

use super::super::tenants::TenantHandle;
use super::pages::{EntryState, Item, number_of};
use crate::Priority;

/// One tenant's entries of one urgency.
#[derive(Clone, Copy, Debug, Default)]
pub(in super::super) struct TenantEntries {
    pub count: u32,
    /// How many of the tenant's entries are parked. Only the first priority has this figure, and a
    /// key whose entries have several tenants counts for one of them.
    pub parked: u32,
    /// How many wait only for room, and a page before which none of those lies.
    pub awaiting_room: u32,
    pub(super) first_page: i64,
    pub bytes: u64,
    pub bytes_in_sweeps: u32,
}

/// `None` for a queue without tenants.
#[derive(Debug, Default)]
pub(super) struct ByTenant(Option<HashMap<(TenantHandle, Priority), TenantEntries>>);

impl ByTenant {
    pub fn new(has_tenants: bool) -> Self {
        Self(has_tenants.then(HashMap::default))
    }

    /// An entry that is new comes from [`EntryState::Removed`].
    #[inline]
    pub fn count(&mut self, old: &Item, new: &Item) {
        if self.0.is_none() || (old.state, old.urgency) == (new.state, new.urgency) {
            return;
        }
        let removed = Item { state: EntryState::Removed, ..*old };
        if old.urgency != new.urgency {
            self.count(old, &removed);
            return self.count(&Item { urgency: new.urgency, ..removed }, new);
        }
        let (bytes, page) = (new.entry.size.stored_bytes(), number_of(new.entry.offset));
        let change =
            |is: fn(EntryState) -> bool| i32::from(is(new.state)) - i32::from(is(old.state));
        self.change((new.tenant, new.urgency), |of| {
            if new.state.awaits_room() && (of.awaiting_room == 0 || page < of.first_page) {
                of.first_page = page;
            }
            let present = change(|state| state != EntryState::Removed);
            of.count = of.count.strict_add_signed(present);
            of.bytes = of.bytes.strict_add_signed(i64::from(present) * bytes as i64);
            of.awaiting_room = of.awaiting_room.strict_add_signed(change(EntryState::awaits_room));
            let coming = change(EntryState::is_in_sweep).saturating_mul(bytes as i32);
            of.bytes_in_sweeps = of.bytes_in_sweeps.saturating_add_signed(coming);
        });
    }

    #[inline]
    pub fn count_parked(&mut self, tenant: TenantHandle, change: i64) {
        if change != 0 {
            self.change((tenant, Priority(0)), |of| {
                of.parked = of.parked.strict_add_signed(change as i32);
            });
        }
    }

    /// Notes that none of a tenant's entries before this page waits for room.
    pub fn pass_over(&mut self, key: (TenantHandle, Priority), page: i64) {
        self.change(key, |of| of.first_page = page);
    }

    pub fn get(&self, key: (TenantHandle, Priority)) -> TenantEntries {
        self.0.as_ref().and_then(|all| all.get(&key)).copied().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&(TenantHandle, Priority), &TenantEntries)> {
        self.0.iter().flatten()
    }

    pub fn shrink(&mut self) {
        self.0.iter_mut().for_each(|all| all.shrink_to(4 * all.len()));
    }

    #[inline]
    fn change(&mut self, key: (TenantHandle, Priority), change: impl FnOnce(&mut TenantEntries)) {
        let Some(all) = &mut self.0 else { return };
        let entries = all.entry(key).or_default();
        change(entries);
        if entries.count == 0 && entries.parked == 0 {
            all.remove(&key);
        }
    }
}
