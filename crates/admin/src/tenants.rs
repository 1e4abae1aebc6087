//! The figures of a queue's tenants, from the prioritizer's summary and the workers' claims.

use std::collections::HashMap;

use offramp_core::{HeldBack, Lane, TenantSummary};
use offramp_protocol::status::{HeldBackBy, TenantStatus};
use offramp_store::Overview;

/// Every tenant that the prioritizer reports on: those with the most work first, and then some that
/// are backed off or in `overrides`.
pub fn reported_tenants(redis: &Overview) -> Vec<TenantStatus> {
    let Some(summary) = &redis.live.summary.tenants else { return Vec::new() };
    let mut claimed = HashMap::<&str, u64>::new();
    for run in redis.claims.iter().filter(|run| run.header.lane != Lane::Dead) {
        let first_of_chains = run.entries.iter().filter(|entry| !entry.follows);
        for name in first_of_chains.filter_map(|entry| run.tenant(entry)) {
            *claimed.entry(name).or_default() += 1;
        }
    }
    let status = |tenant: &TenantSummary| {
        let running = claimed.get(&*tenant.name).map_or(0, |&count| tenant.runnable.min(count));
        let waiting = tenant.runnable - running;
        // The summary is a little older than the pauses, and stands still without a prioritizer.
        let (held_back, error) = match &tenant.held_back {
            _ if redis.pauses.stops_tenant(&tenant.name) => (Some(HeldBackBy::Paused), None),
            None | Some(HeldBack::Paused) => (None, None),
            Some(HeldBack::Failing { error, .. }) => (Some(HeldBackBy::Failing), Some(error)),
            Some(HeldBack::Busy { error, .. }) => (Some(HeldBackBy::Busy), Some(error)),
            Some(HeldBack::SlowCalls) => (Some(HeldBackBy::SlowCalls), None),
            Some(HeldBack::Concurrency) => (Some(HeldBackBy::Concurrency), None),
            Some(HeldBack::RateLimit) => (Some(HeldBackBy::RateLimit), None),
        };
        let since = tenant.waiting_since.filter(|_| waiting > 0);
        TenantStatus {
            name: tenant.name.clone(),
            waiting,
            running,
            parked: tenant.parked,
            oldest_wait_seconds: since.map(|since| redis.now.since(since).as_secs_f64()),
            held_back,
            error: error.cloned(),
        }
    };
    summary.tenants.iter().map(status).collect()
}
