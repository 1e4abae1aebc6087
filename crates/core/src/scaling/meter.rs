//! Rates and handler time, from the differences between measurements.

use std::collections::VecDeque;
use std::time::Duration;

use super::QueueLoad;
use crate::{Timestamp, Totals};

/// A rate is the median over this many spans. A burst touches two at most, so it counts once, as
/// backlog, and not again as a rate that will last.
const SPANS: u32 = 5;
/// How many calls the mean of a queue's whole life weighs, until there are newer ones.
const PRIOR_CALLS: u64 = 10;

#[derive(Debug)]
pub(super) struct Meter {
    span: Duration,
    /// Oldest first.
    samples: VecDeque<Sample>,
    /// Sums in which older calls fade.
    calls: f64,
    seconds: f64,
    refusals: f64,
    /// Since when every slot is taken and no call has ended.
    stalled: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub load: QueueLoad,
    pub unread: u64,
}

impl Sample {
    /// Every attempt that was ever due. Retries and delayed messages arrive when they fall due.
    pub fn arrived(&self) -> u64 {
        let QueueLoad { totals, ready, running, blocked, .. } = self.load;
        totals.handled + self.unread + ready + running + blocked
    }
}

impl Meter {
    pub fn new(drain_within: Duration) -> Self {
        let span = (drain_within / 10).clamp(Duration::from_secs(1), Duration::from_secs(60));
        let samples = VecDeque::new();
        Self { span, samples, calls: 0.0, seconds: 0.0, refusals: 0.0, stalled: None }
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
                let fade = (-now.since(last.now).div_duration_f64(self.span * 2)).exp();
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
        let is_stalled = !has_moved && slots > 0 && load.running >= slots;
        self.stalled = is_stalled.then(|| self.stalled.unwrap_or(now));

        self.samples.push_back(Sample { load: *load, unread });
        // Enough for every span, also where measurements are further apart than a span.
        while self.samples.len() > SPANS as usize + 1
            && now.since(self.samples[1].load.now) > self.span * SPANS * 2
        {
            self.samples.pop_front();
        }
    }

    /// Seconds for each message. Calls that have not ended take at least as long as they have run,
    /// so jobs of an hour get more workers before the first of them ends.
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

    /// By how much a figure lastingly grows each second.
    pub fn rate(&self, figure: impl Fn(&Sample) -> u64) -> f64 {
        let mut rates = [0.0; SPANS as usize];
        for (rate, (from, to)) in rates.iter_mut().zip(self.spans()) {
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

    /// The first and last sample of each span, newest span first.
    pub fn spans(&self) -> impl Iterator<Item = (&Sample, &Sample)> {
        let mut samples = self.samples.iter().rev();
        let mut to = samples.next();
        // Measurements come a little early or late, which must not make a span a whole one longer.
        let least = self.span.mul_f64(0.9);
        let span = move || {
            let end = to?;
            to = samples.find(|sample| end.load.now.since(sample.load.now) >= least);
            Some((to?, end))
        };
        std::iter::from_fn(span).take(SPANS as usize)
    }
}

/// Calls that neither finished a message nor spent an attempt.
fn refusals(totals: &Totals) -> u64 {
    totals.handled.saturating_sub(totals.done + totals.failed)
}
