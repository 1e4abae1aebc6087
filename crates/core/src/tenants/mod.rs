//! Tenants: the customers among whom a queue shares its handler time.

mod names;
mod summary;

use std::collections::BTreeMap;

pub use self::names::{TenantColumn, TenantColumnBuilder, TenantNames};
pub use self::summary::{HeldBack, TenantSummary, TenantsSummary};

/// The most bytes that a tenant's name may have.
pub const MAX_TENANT_BYTES: usize = 256;

/// A queue's `tenant` table, without the field that names the tenant.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TenantRules {
    pub limits: TenantLimits,
    /// Each is complete: what an override leaves out has been taken from `limits`.
    pub overrides: BTreeMap<String, TenantLimits>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TenantLimits {
    /// Its share of the handler time, beside the weights of the other tenants with work.
    pub weight: u32,
    /// The most messages that may run at once, across all workers.
    pub concurrency: Option<u32>,
    /// Attempts per second, across all workers.
    pub rate_limit: Option<f64>,
}

impl Default for TenantLimits {
    fn default() -> Self {
        Self { weight: 1, concurrency: None, rate_limit: None }
    }
}

impl TenantRules {
    pub fn limits_of(&self, tenant: &str) -> TenantLimits {
        self.overrides.get(tenant).copied().unwrap_or(self.limits)
    }
}
