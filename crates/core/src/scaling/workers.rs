//! The autoscaler's rule for workers:
//!
//! workers = handler time × (arrival rate + backlog ÷ `drain_within`) ÷ `concurrency`

use super::history::{LoadHistory, LoadSample};
use super::{HEADROOM, QueueLoad, ReplicaNeed, ScalePolicy, count, per_second, round_up};
use crate::{Order, Timestamp};

/// If the handler answers "busy" to more than this share of calls, more workers will not help.
const MAX_BUSY_SHARE: f64 = 0.1;

#[derive(Debug, Default)]
pub(super) struct WorkerRule {
    /// The worker count that was chosen for a backlog, and the deadline for clearing it. Without
    /// this the count would shrink with the backlog, which would take many times `drain_within`.
    drain_plan: (u32, Timestamp),
}

impl WorkerRule {
    /// `last` is the count that was last asked for.
    pub fn need(
        &mut self,
        policy: &ScalePolicy,
        load: &QueueLoad,
        unread: u64,
        history: &LoadHistory,
        last: u32,
    ) -> ReplicaNeed {
        let unread = (unread as f64 * history.passing_share()).ceil() as u64;
        let unread = load.set_aside + if load.parked_full { 0 } else { unread };
        let waiting = unread + load.ready + load.blocked;
        // A light load is often finished between two measurements, so recent calls count too.
        let is_active = waiting + load.running > 0 || history.has_moved(|totals| totals.handled);
        let for_slots = |slots: f64| round_up(slots / f64::from(policy.concurrency));
        if !is_active {
            return ReplicaNeed::new(0, "nothing is waiting or running");
        }
        if load.paused {
            let replicas = for_slots(load.running as f64).min(last).max(u32::from(load.ready > 0));
            return ReplicaNeed::new(replicas, "the queue is paused");
        }
        let Some(seconds) = history.handler_time() else {
            let reason = format!("{} waiting, and no call has ended yet", count(waiting));
            return ReplicaNeed::new(for_slots(load.running as f64).min(last).max(1), reason);
        };

        let (arriving, limit) = (history.rate(LoadSample::arrived), policy.rate_limit);
        let (limited, tenants) = (load.limited().min(waiting), load.tenants.unwrap_or_default());
        let allowed = tenants.limited_slots as f64 / seconds.max(1e-9) + tenants.limited_rate;
        // What limited tenants get to run is part of the arrival rate, so it is not added to that.
        let rate_to_drain_in = |time: f64| {
            arriving.max(allowed.min(limited as f64 / time)) + (waiting - limited) as f64 / time
        };
        let to_drain_in = |time: f64| {
            for_slots(seconds * rate_to_drain_in(time).min(limit.unwrap_or(f64::INFINITY)))
        };
        let drain_within = policy.drain_within.as_secs_f64();
        let (mut replicas, mut kept) = (to_drain_in(drain_within), 0);
        let (planned, deadline) = self.drain_plan;
        if replicas >= planned || deadline <= load.now {
            self.drain_plan = (replicas, load.now + policy.drain_within);
        } else {
            kept = to_drain_in(deadline.since(load.now).as_secs_f64()).min(planned);
        }

        let mut reason = format!("{} waiting at {} each", count(waiting), duration(seconds));
        if arriving >= 0.05 {
            reason += &format!(", {} arriving", per_second(arriving));
        }
        if let Some(limit) = limit.filter(|&limit| rate_to_drain_in(drain_within) > limit) {
            reason += &format!("; the rate limit is {}", per_second(limit));
        }
        if limited > 0 {
            reason += &format!("; {} are of tenants that are held back", count(limited));
        }
        // Unread records add nothing: they are read within moments, unless there is no room.
        let usable = load.tenants.map_or(u64::MAX, |tenants| tenants.usable_slots);
        let max_parallel_calls = max_parallel_calls(policy.order, load, unread).min(usable);
        let most = for_slots(max_parallel_calls as f64);
        if most < replicas {
            replicas = most;
            reason += &format!("; only {} can run at once", count(max_parallel_calls));
        }
        let flow = arriving.min(history.rate(|sample| sample.load.totals.handled));
        // Long calls barely show in the rates, but stopping their workers would cancel them.
        let long_calls = if seconds >= 1.0 { load.running } else { 0 };
        let in_use = (seconds * flow * HEADROOM).max(long_calls as f64);
        replicas = replicas.max(for_slots(in_use).min(last));
        // One tenant's refusals say nothing of what the handler would take of the others.
        let is_busy = history.refused_share() > MAX_BUSY_SHARE
            && load.tenants.is_none_or(|tenants| tenants.all_backed_off);
        if (load.handler_down || is_busy) && replicas > load.workers {
            (replicas, kept) = (load.workers.min(last), 0);
            reason += "; the handler is busy, so more workers would not help";
        }
        ReplicaNeed { replicas: replicas.max(1), kept: kept.min(most), reason }
    }
}

/// How many calls could be open at this moment.
fn max_parallel_calls(order: Order, load: &QueueLoad, unread: u64) -> u64 {
    let staged = load.ready + load.running;
    match order {
        Order::None => staged + unread,
        // If messages are already blocked by their keys, most unread ones will have the same keys
        // and add no parallelism.
        Order::Auto | Order::Key if load.blocked > 0 => staged,
        Order::Auto | Order::Key => staged + unread,
        Order::Partition => (staged + unread).min(load.partitions.into()),
    }
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..0.000_95 => format!("{:.0} µs", seconds * 1e6),
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        _ => format!("{seconds:.1} s"),
    }
}
