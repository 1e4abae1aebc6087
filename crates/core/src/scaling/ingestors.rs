//! The autoscaler's rule for ingestors: add one whenever the number of unread records keeps growing
//! although Redis has room for them.

use super::meter::{Meter, Sample};
use super::{HEADROOM, Need, QueueLoad, ScalePolicy, count, per_second, whole};

/// For how many measuring intervals in a row the unread records must have grown.
const GROWING: usize = 3;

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
        meter: &Meter,
        last: u32,
    ) -> Need {
        if unread == 0 && !meter.has_moved(|totals| totals.staged) {
            return Need::new(0, "nothing is unread");
        }
        let mut reason = format!("{} unread", count(unread));
        if load.staging_full || load.paused {
            reason += if load.paused { ", and paused" } else { ", and no room to stage more" };
            return Need::new(1, reason);
        }
        let staging = meter.rate(|sample| sample.load.totals.staged);
        // Growth that was measured with another number of ingestors says nothing about the current
        // number.
        let is_behind = |(from, to): &(&Sample, &Sample)| {
            to.unread > from.unread
                && !from.load.staging_full
                && from.load.ingestors == load.ingestors
        };
        // A backlog that takes less than a second to read is normal and is ignored below.
        let is_growing = meter.spans().take_while(is_behind).count() >= GROWING;
        if is_growing && staging > 0.0 && unread as f64 > staging && load.ingestors > 0 {
            self.capacity = Some(staging / f64::from(load.ingestors));
            reason += &format!(" and growing, with {} staged", per_second(staging));
            if load.ingestors >= load.partitions {
                reason += "; each partition has an ingestor already";
            }
            return Need::new((load.ingestors + 1).min(load.partitions).max(1), reason);
        }
        let inflow = meter.rate(|sample| sample.load.totals.staged + sample.unread);
        let rate = inflow * HEADROOM + unread as f64 / policy.drain_within.as_secs_f64();
        let kept = self.capacity.map_or(1, |capacity| whole(rate / capacity).min(last));
        reason += &format!(", {} arriving", per_second(inflow));
        Need::new(kept.max(1), reason)
    }
}
