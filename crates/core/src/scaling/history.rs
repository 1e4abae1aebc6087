//! Derives message rates and the mean handler time from successive measurements of a queue, for the
//! autoscaler's rules.

use std::collections::VecDeque;
use std::time::Duration;

use super::QueueLoad;
use crate::{Timestamp, Totals};

/// A rate is the median over this many intervals. A burst touches at most two of them, so it counts
/// once, as backlog, and not again as a lasting rate.
const INTERVALS: u32 = 5;
/// At start-up, the queue's lifetime mean of handler time is given the weight of this many calls.
const PRIOR_CALLS: u64 = 10;

#[derive(Debug)]
pub(super) struct LoadHistory {
    interval: Duration,
    /// Oldest first.
    samples: VecDeque<LoadSample>,
    /// These three are sums in which the weight of older calls decays exponentially.
    calls: f64,
    seconds: f64,
    refusals: f64,
    /// Since when every worker slot has been busy without any call ending.
    stalled: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct LoadSample {
    pub load: QueueLoad,
    pub unread: u64,
}

impl LoadSample {
    /// A running total of the attempts that have become due. Retries and delayed messages count as
    /// arriving when their wait ends, and those of a tenant that is held back when they run.
    pub fn arrived(&self) -> u64 {
        let QueueLoad { totals, ready, running, blocked, set_aside, .. } = self.load;
        let waiting = (set_aside + ready + blocked).saturating_sub(self.load.limited());
        totals.handled + self.unread + waiting + running
    }
}

impl LoadHistory {
    pub fn new(drain_within: Duration) -> Self {
        let interval = (drain_within / 10).clamp(Duration::from_secs(1), Duration::from_secs(60));
        let samples = VecDeque::new();
        Self { interval, samples, calls: 0.0, seconds: 0.0, refusals: 0.0, stalled: None }
    }

    pub fn record(&mut self, load: &QueueLoad, unread: u64, concurrency: u32) {
        let (now, totals) = (load.now, load.totals);
        // Redis has lost its state, or another Redis with another clock has taken over.
        let went_back = |last: &QueueLoad| {
            now < last.now
                || totals.handled < last.totals.handled
                || totals.staged < last.totals.staged
        };
        if self.samples.back().is_some_and(|last| went_back(&last.load)) {
            self.samples.clear();
        }
        let mut has_moved = true;
        match self.samples.back().map(|last| last.load) {
            Some(last) if totals.handled > last.totals.handled => {
                let fade = (-now.since(last.now).div_duration_f64(self.interval * 2)).exp();
                self.calls = self.calls * fade + (totals.handled - last.totals.handled) as f64;
                self.seconds = self.seconds * fade
                    + totals.busy.saturating_sub(last.totals.busy).as_secs_f64();
                self.refusals = self.refusals * fade
                    + refusals(&totals).saturating_sub(refusals(&last.totals)) as f64;
            }
            Some(_) => has_moved = false,
            None if self.calls == 0.0 && totals.handled > 0 => {
                self.calls = totals.handled.min(PRIOR_CALLS) as f64;
                self.seconds = totals.busy.as_secs_f64() / totals.handled as f64 * self.calls;
            }
            None => {}
        }
        let slots = u64::from(load.workers) * u64::from(concurrency);
        let is_full = load.running >= slots || load.tenants.is_some_and(|of| of.keeps_slots_free);
        let is_stalled = !has_moved && slots > 0 && is_full;
        self.stalled = is_stalled.then(|| self.stalled.unwrap_or(now));

        self.samples.push_back(LoadSample { load: *load, unread });
        // Keep enough samples for all intervals, even if measurements are more than one interval
        // apart.
        while self.samples.len() > INTERVALS as usize + 1
            && now.since(self.samples[1].load.now) > self.interval * INTERVALS * 2
        {
            self.samples.pop_front();
        }
    }

    /// The handler's seconds per message. A call in progress takes at least as long as it has run
    /// so far, so hour-long jobs get more workers before the first of them ends.
    pub fn handler_time(&self) -> Option<f64> {
        let measured = (self.calls > 0.0).then(|| self.seconds / self.calls);
        let running = self.stalled.zip(self.samples.back());
        let running = running.map(|(since, last)| last.load.now.since(since).as_secs_f64());
        measured.into_iter().chain(running.filter(|&seconds| seconds > 0.0)).reduce(f64::max)
    }

    /// The share of recent calls to which the handler said "busy".
    pub fn refused_share(&self) -> f64 {
        if self.calls > 0.0 { self.refusals / self.calls } else { 0.0 }
    }

    /// The share of recently read records that have passed the filter, or of all if none was read.
    pub fn passing_share(&self) -> f64 {
        let counts = |sample: &LoadSample| (sample.load.totals.staged, sample.load.filtered);
        let (first, last) = (self.samples.front().map(counts), self.samples.back().map(counts));
        let ((read, filtered), before) =
            (last.unwrap_or_default(), first.filter(|_| first != last));
        let (read_before, filtered_before) = before.unwrap_or_default();
        1.0 - filtered.saturating_sub(filtered_before) as f64 / (read - read_before).max(1) as f64
    }

    /// The median growth of a figure per second, or zero if it is shrinking.
    pub fn rate(&self, figure: impl Fn(&LoadSample) -> u64) -> f64 {
        let mut rates = [0.0; INTERVALS as usize];
        for (rate, (from, to)) in rates.iter_mut().zip(self.intervals()) {
            let seconds = to.load.now.since(from.load.now).as_secs_f64();
            *rate = (figure(to) as f64 - figure(from) as f64) / seconds;
        }
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2].max(0.0)
    }

    /// Whether a figure has changed since the measurement before.
    pub fn has_moved(&self, figure: impl Fn(&Totals) -> u64) -> bool {
        let mut latest = self.samples.iter().rev().map(|sample| figure(&sample.load.totals));
        matches!((latest.next(), latest.next()), (Some(last), Some(before)) if last != before)
    }

    /// The first and last sample of each interval, newest interval first.
    pub fn intervals(&self) -> impl Iterator<Item = (&LoadSample, &LoadSample)> {
        let mut samples = self.samples.iter().rev();
        let mut to = samples.next();
        // A measurement may come slightly early. Without this tolerance, its interval would stretch
        // to the measurement after it.
        let least = self.interval.mul_f64(0.9);
        let interval = move || {
            let end = to?;
            to = samples.find(|sample| end.load.now.since(sample.load.now) >= least);
            Some((to?, end))
        };
        std::iter::from_fn(interval).take(INTERVALS as usize)
    }
}

/// Calls that neither finished a message nor spent an attempt.
fn refusals(totals: &Totals) -> u64 {
    totals.handled.saturating_sub(totals.done + totals.failed)
}
