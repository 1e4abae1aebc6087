//! The autoscaler's rule for ingestors: add one whenever the number of unread records keeps growing
//! although Redis has room for them.

use super::history::{LoadHistory, LoadSample};
use super::{HEADROOM, QueueLoad, ReplicaNeed, ScalePolicy, count, per_second, round_up};

/// For how many measuring intervals in a row the unread records must have grown.
const GROWING_INTERVALS: usize = 3;

#[derive(Debug, Default)]
pub(super) struct IngestorRule {
    /// The records that one ingestor staged each second when they last fell behind.
    capacity: Option<f64>,
}

impl IngestorRule {
    /// `last` is the count that was last asked for.
    pub fn need(
        &mut self,
        policy: &ScalePolicy,
        load: &QueueLoad,
        unread: u64,
        history: &LoadHistory,
        last: u32,
    ) -> ReplicaNeed {
        if unread == 0 && !history.has_moved(|totals| totals.staged) {
            return match load.needs_ingestor {
                true => ReplicaNeed::new(1, "messages are set aside, to be fetched in their turn"),
                false => ReplicaNeed::new(0, "nothing is unread"),
            };
        }
        let mut reason = format!("{} unread", count(unread));
        if load.staging_full || load.paused {
            reason += if load.paused { ", and paused" } else { ", and no room to stage more" };
            return ReplicaNeed::new(1, reason);
        }
        let staging = history.rate(|sample| sample.load.totals.staged);
        // Growth that was measured with another number of ingestors says nothing about the current
        // number.
        let is_behind = |(from, to): &(&LoadSample, &LoadSample)| {
            to.unread > from.unread
                && !from.load.staging_full
                && from.load.ingestors == load.ingestors
        };
        // A backlog that takes less than a second to read is normal and is ignored below.
        let is_growing = history.intervals().take_while(is_behind).count() >= GROWING_INTERVALS;
        if is_growing && staging > 0.0 && unread as f64 > staging && load.ingestors > 0 {
            self.capacity = Some(staging / f64::from(load.ingestors));
            reason += &format!(" and growing, with {} staged", per_second(staging));
            if load.ingestors >= load.partitions {
                reason += "; each partition has an ingestor already";
            }
            return ReplicaNeed::new((load.ingestors + 1).min(load.partitions).max(1), reason);
        }
        let inflow = history.rate(|sample| sample.load.totals.staged + sample.unread);
        let rate = inflow * HEADROOM + unread as f64 / policy.drain_within.as_secs_f64();
        let kept = self.capacity.map_or(1, |capacity| round_up(rate / capacity).min(last));
        reason += &format!(", {} arriving", per_second(inflow));
        ReplicaNeed::new(kept.max(1), reason)
    }
}
