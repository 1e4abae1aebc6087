//! Keeps one tenant from taking all of a worker's slots while other tenants have work too.
//!
//! The prioritizer holds back a tenant whose calls are known to be slow. But when quick calls begin
//! to hang, what it has published already would fill every slot before it could notice.

use foldhash::HashMap;
use offramp_core::key_hash;

/// A worker with fewer slots would lose too much by keeping one free.
const FEWEST_SLOTS: usize = 8;

/// Stands for a tenant's name.
pub(super) type TenantHash = u64;

pub(super) struct SlotTenants {
    slots: usize,
    /// How many busy slots each tenant has.
    busy: HashMap<TenantHash, usize>,
}

impl SlotTenants {
    pub fn new(slots: usize) -> Self {
        Self { slots, busy: HashMap::default() }
    }

    #[inline]
    pub fn hash(tenant: &str) -> TenantHash {
        key_hash(Some(tenant.as_bytes()))
    }

    #[inline]
    pub fn start(&mut self, tenant: &str) -> TenantHash {
        let hash = Self::hash(tenant);
        *self.busy.entry(hash).or_default() += 1;
        hash
    }

    #[inline]
    pub fn end(&mut self, tenant: TenantHash) {
        let slots = self.busy.get_mut(&tenant).expect("it has started");
        *slots -= 1;
        if *slots == 0 {
            self.busy.remove(&tenant);
        }
    }

    /// The tenant that has all slots but one, if one has.
    #[inline]
    pub fn of_all_others(&self) -> Option<TenantHash> {
        let only = if self.busy.len() == 1 { self.busy.iter().next()? } else { return None };
        (self.slots >= FEWEST_SLOTS && only.1 + 1 >= self.slots).then_some(*only.0)
    }
}
