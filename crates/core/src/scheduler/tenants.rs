//! The tenants that have unfinished messages, and how many each has staged.
//!
//! A chain is the staged messages of one key, which must run in order.

use std::sync::Arc;

use foldhash::HashMap;

use super::message_state::MessageState;
use crate::{BatchIndex, Pauses, Priority, TenantColumn, TenantLimits, TenantRules};

/// A tenant's place in [`Tenants`]. Once the tenant is removed, another may get the same handle.
pub(super) type TenantHandle = u32;

/// The tenant "", which is never removed. Every message of a queue without tenants has it.
pub(super) const UNNAMED: TenantHandle = 0;

/// What one tenant has of one priority.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TenantLevel {
    /// Of its staged messages that are not parked, and of those that sweeps are fetching.
    pub staged_bytes: u64,
    pub coming_bytes: u32,
    pub ready: u32,
}

#[derive(Debug)]
pub(super) struct Tenant {
    pub name: Arc<str>,
    pub limits: TenantLimits,
    pub is_paused: bool,
    /// Its staged messages, and those of them that are parked.
    pub unfinished: u32,
    pub parked: u32,
    /// Its chains and unordered messages that are published, each of which may take up a slot.
    pub published: u32,
    pub levels: [TenantLevel; Priority::LIMIT],
}

#[derive(Debug, Default)]
pub(super) struct Tenants {
    /// `None` for a queue without tenants, of which nothing is counted.
    rules: Option<TenantRules>,
    pauses: Pauses,
    all: Vec<Option<Tenant>>,
    vacant: Vec<TenantHandle>,
    by_name: HashMap<Arc<str>, TenantHandle>,
    /// The sum of all tenants' `published`.
    pub published: u64,
    /// By priority, how many ready messages waited for their tenants' limits at the last review.
    pub held_back: [u64; Priority::LIMIT],
}

impl Tenants {
    /// Applies new rules and pauses, and starts counting from zero.
    pub fn reset(&mut self, rules: Option<&TenantRules>, pauses: &Pauses) {
        (self.rules, self.pauses, self.published) = (rules.cloned(), pauses.clone(), 0);
        let Some(rules) = rules else { return *self = Self::default() };
        for tenant in self.all.iter_mut().flatten() {
            *tenant = Tenant::new(tenant.name.clone(), rules, pauses);
        }
        self.find_or_add("");
    }

    #[inline]
    pub fn is_used(&self) -> bool {
        self.rules.is_some()
    }

    pub fn has_override(&self, tenant: &Tenant) -> bool {
        self.rules.as_ref().is_some_and(|rules| rules.overrides.contains_key(&*tenant.name))
    }

    /// The handle of each of a list's entries, or nothing for a queue without tenants. An entry that
    /// takes the tenant of its key has [`UNNAMED`].
    pub fn handles_of(&mut self, column: &TenantColumn, entries: usize) -> Vec<TenantHandle> {
        if !self.is_used() {
            return Vec::new();
        }
        let by_place = Vec::from_iter(column.names.iter().map(|name| self.find_or_add(name)));
        let handle = |position| {
            let place: &u32 = column.places.get(position)?;
            by_place.get(place.checked_sub(1)? as usize).copied()
        };
        (0..entries).map(|position| handle(position).unwrap_or(UNNAMED)).collect()
    }

    /// The opposite of [`Self::handles_of`].
    pub fn column_of(&self, handles: &[TenantHandle]) -> TenantColumn {
        if !self.is_used() || handles.iter().all(|&handle| handle == UNNAMED) {
            return TenantColumn::default();
        }
        handles.iter().map(|&handle| Some(&*self[handle].name)).collect()
    }

    /// Counts a staged message's change of state. One that is new comes from `Finished`.
    #[inline]
    pub fn count(
        &mut self,
        (handle, priority, bytes): (TenantHandle, Priority, u32),
        old: MessageState,
        new: MessageState,
    ) {
        use MessageState::{Finished, Published, Ready};
        let change = |count: &mut u32, is: fn(MessageState) -> bool| {
            *count = *count + u32::from(is(new)) - u32::from(is(old));
        };
        self.published = self.published + u64::from(new == Published) - u64::from(old == Published);
        let tenant = &mut self[handle];
        change(&mut tenant.unfinished, |state| state != Finished);
        change(&mut tenant.parked, MessageState::is_parked);
        change(&mut tenant.published, |state| state == Published);
        let level = &mut tenant.levels[priority.index() % Priority::LIMIT];
        change(&mut level.ready, |state| state == Ready);
        let staged = |state: MessageState| match state == Finished || state.is_parked() {
            true => 0,
            false => u64::from(bytes) + BatchIndex::ENTRY_OVERHEAD,
        };
        level.staged_bytes = level.staged_bytes + staged(new) - staged(old);
    }

    #[inline]
    pub fn is_paused(&self, handle: TenantHandle) -> bool {
        self.get(handle).is_some_and(|tenant| tenant.is_paused)
    }

    /// For a handle that was kept for a while, or of a queue without tenants.
    #[inline]
    pub fn get(&self, handle: TenantHandle) -> Option<&Tenant> {
        self.all.get(handle as usize)?.as_ref()
    }

    /// No handle is this high.
    pub fn handle_limit(&self) -> usize {
        self.all.len()
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (TenantHandle, &Tenant)> {
        (0..).zip(&self.all).filter_map(|(handle, tenant)| Some((handle, tenant.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Tenant> {
        self.all.iter_mut().flatten()
    }

    /// Removes tenants that have no unfinished message, and gives back their memory.
    pub fn remove(&mut self, handles: &[TenantHandle]) {
        for &handle in handles {
            let tenant = self.all[handle as usize].take().expect("a tenant is removed once");
            self.by_name.remove(&tenant.name);
            self.vacant.push(handle);
        }
        while self.all.pop_if(|last| last.is_none()).is_some() {}
        // The lowest handles are used again first, so that the highest fall free.
        self.vacant.retain(|&handle| (handle as usize) < self.all.len());
        self.vacant.sort_unstable_by(|one, other| other.cmp(one));
        self.vacant.shrink_to(2 * self.vacant.len());
        self.all.shrink_to(2 * self.all.len());
        self.by_name.shrink_to(2 * self.by_name.len());
    }

    #[inline]
    fn find_or_add(&mut self, name: &str) -> TenantHandle {
        if let Some(&handle) = self.by_name.get(name) {
            return handle;
        }
        let rules = self.rules.as_ref().expect("only a queue with tenants adds any");
        let tenant = Tenant::new(name.into(), rules, &self.pauses);
        let handle = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(None);
            self.all.len() as TenantHandle - 1
        });
        self.by_name.insert(tenant.name.clone(), handle);
        self.all[handle as usize] = Some(tenant);
        handle
    }
}

impl Tenant {
    fn new(name: Arc<str>, rules: &TenantRules, pauses: &Pauses) -> Self {
        let (limits, is_paused) = (rules.limits_of(&name), pauses.stops_tenant(&name));
        let (unfinished, parked, published, levels) = Default::default();
        Self { name, limits, is_paused, unfinished, parked, published, levels }
    }
}

impl std::ops::Index<TenantHandle> for Tenants {
    type Output = Tenant;

    #[inline]
    fn index(&self, handle: TenantHandle) -> &Tenant {
        self.all[handle as usize].as_ref().expect("a tenant with messages is kept")
    }
}

impl std::ops::IndexMut<TenantHandle> for Tenants {
    #[inline]
    fn index_mut(&mut self, handle: TenantHandle) -> &mut Tenant {
        self.all[handle as usize].as_mut().expect("a tenant with messages is kept")
    }
}
