//! A circuit breaker that stops a worker from claiming messages while its handler is down. The
//! prioritizer has one for each tenant too, which stops that tenant's messages.
//!
//! Without it, an outage would use up the attempts of every message in the queue. After enough
//! failures in a row the breaker opens, and the worker claims only single messages, called probes,
//! at growing intervals. The first success closes it again.

use std::time::Duration;

use crate::{Outcome, Timestamp, key_hash};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// The most failures in a row that are ever tolerated.
const MOST_TOLERATED: u32 = 1280;

/// `failures` counts consecutive calls, and `successes` consecutive first attempts.
#[derive(Debug, Default)]
pub struct Breaker {
    failures: u32,
    successes: u32,
    /// How many failures in a row it takes to open, if more than [`Self::THRESHOLD`]. Where
    /// successes lie among many failures, the messages are at fault and not the handler.
    tolerated: u32,
    /// The hashes of the tenants whose calls are counted in `failures`.
    failed_tenants: Vec<u64>,
    outage: Option<Box<HandlerOutage>>,
}

#[derive(Debug)]
struct HandlerOutage {
    since: Timestamp,
    error: String,
    probes: u32,
    next_probe: Timestamp,
}

/// What a worker may claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Everything,
    Probe(Probe),
    NothingUntil(Timestamp),
}

/// Which message to claim as a probe. The next one in line is a poor test, because it may belong to
/// the same series of bad messages that opened the breaker. But it is the likeliest to be a retry,
/// and there are handlers that fail most first attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Newest,
    Random,
    Oldest,
}

impl Breaker {
    /// How many calls must fail in a row before the handler is taken to be down.
    pub(crate) const THRESHOLD: u32 = 20;

    /// Updates the breaker with the outcome of a call. `attempt` counts from 1.
    #[inline]
    pub fn record(&mut self, outcome: &Outcome, attempt: u32, now: Timestamp) {
        match outcome {
            // A handler that rejects a message is up and answering.
            Outcome::Done | Outcome::Reject { .. } => self.succeed(attempt),
            // Only a first attempt counts. A message that has failed before is likely to fail
            // again, however healthy the handler is.
            Outcome::Retry { error, .. } if attempt == 1 => self.fail(error, now),
            Outcome::Busy { error, .. } | Outcome::Unreached { error } => self.fail(error, now),
            _ => {}
        }
    }

    /// For a worker of a queue with tenants. The prioritizer backs off from a tenant whose calls
    /// fail, so here each tenant counts only once. A handler that cannot be reached is down for all.
    #[inline]
    pub fn record_of_tenant(&mut self, tenant: &str, call: (&Outcome, u32), now: Timestamp) {
        let (outcome, attempt) = call;
        if let (Outcome::Retry { .. }, 1) | (Outcome::Busy { .. }, _) = call
            && self.outage.is_none()
        {
            let hash = key_hash(Some(tenant.as_bytes()));
            if self.failed_tenants.contains(&hash) {
                return;
            }
            self.failed_tenants.push(hash);
        }
        self.record(outcome, attempt, now);
    }

    #[inline]
    pub fn admission(&self, now: Timestamp) -> Admission {
        match &self.outage {
            None => Admission::Everything,
            // The clock may have been set back.
            Some(outage) if now < outage.next_probe && outage.next_probe <= now + LONGEST_PAUSE => {
                Admission::NothingUntil(outage.next_probe)
            }
            // The first in line is of the tenant whose turn it is, and so the likeliest to be well.
            Some(_) if !self.failed_tenants.is_empty() => Admission::Probe(Probe::Oldest),
            // A failed probe spends an attempt, so the oldest message is seldom taken.
            Some(outage) if matches!(outage.probes % 32, 3 | 5) => Admission::Probe(Probe::Oldest),
            Some(outage) if outage.probes % 2 == 0 => Admission::Probe(Probe::Newest),
            Some(_) => Admission::Probe(Probe::Random),
        }
    }

    /// Records that a probe was claimed, and doubles the pause before the next, up to a limit.
    pub fn probed(&mut self, now: Timestamp) {
        if let Some(outage) = &mut self.outage {
            outage.probes = outage.probes.saturating_add(1);
            outage.next_probe =
                now + (FIRST_PAUSE * (1 << outage.probes.min(8))).min(LONGEST_PAUSE);
        }
    }

    /// Since when the handler has been down, and its last error.
    pub fn outage(&self) -> Option<(Timestamp, &str)> {
        self.outage.as_ref().map(|outage| (outage.since, outage.error.as_str()))
    }

    #[inline]
    fn succeed(&mut self, attempt: u32) {
        let failures = std::mem::take(&mut self.failures);
        let after_retry = if attempt > 1 { 2 * self.tolerated.max(Self::THRESHOLD) } else { 0 };
        let wanted = failures.saturating_mul(8).max(after_retry).min(MOST_TOLERATED);
        self.successes = self.successes.saturating_add(u32::from(attempt == 1));
        self.tolerated =
            if self.successes >= Self::THRESHOLD { 0 } else { self.tolerated.max(wanted) };
        self.failed_tenants.clear();
        self.outage = None;
    }

    fn fail(&mut self, error: &str, now: Timestamp) {
        self.successes = 0;
        self.failures = self.failures.saturating_add(1);
        if self.failures >= Self::THRESHOLD.max(self.tolerated) {
            let new_outage = || {
                let next_probe = now + FIRST_PAUSE;
                Box::new(HandlerOutage { since: now, error: String::new(), probes: 0, next_probe })
            };
            error.clone_into(&mut self.outage.get_or_insert_with(new_outage).error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail(breaker: &mut Breaker, times: u32, attempt: u32) {
        let failure = Outcome::Retry { after: None, error: "HTTP 500".into() };
        (0..times).for_each(|_| breaker.record(&failure, attempt, Timestamp(0)));
    }

    #[test]
    fn only_first_attempts_in_a_row_are_an_outage() {
        let mut breaker = Breaker::default();
        fail(&mut breaker, 1000, 2);
        fail(&mut breaker, 19, 1);
        (0..20).for_each(|_| breaker.record(&Outcome::Done, 1, Timestamp(0)));
        fail(&mut breaker, 19, 1);
        assert_eq!(breaker.admission(Timestamp(0)), Admission::Everything);
        fail(&mut breaker, 1, 1);
        assert_eq!(breaker.admission(Timestamp(0)), Admission::NothingUntil(Timestamp(100)));
    }

    #[test]
    fn a_long_outage_gets_a_probe_every_three_seconds_until_one_succeeds() {
        let mut breaker = Breaker::default();
        fail(&mut breaker, 20, 1);
        let mut probes = 0;
        for now in (0..300_000).step_by(100).map(Timestamp) {
            if let Admission::Probe(_) = breaker.admission(now) {
                breaker.probed(now);
                probes += 1;
            }
        }
        assert_eq!(probes, 103);
        breaker.record(&Outcome::Done, 1, Timestamp(300_000));
        assert_eq!(breaker.admission(Timestamp(300_000)), Admission::Everything);
    }

    #[test]
    fn successes_among_failures_and_successful_retries_raise_the_threshold() {
        let mut breaker = Breaker::default();
        fail(&mut breaker, 20, 1);
        breaker.record(&Outcome::Done, 1, Timestamp(0));
        fail(&mut breaker, 159, 1);
        assert_eq!(breaker.outage(), None);
        fail(&mut breaker, 1, 1);
        assert_eq!(breaker.outage(), Some((Timestamp(0), "HTTP 500")));

        let mut breaker = Breaker::default();
        (0..100).for_each(|_| breaker.record(&Outcome::Done, 3, Timestamp(0)));
        fail(&mut breaker, 1_279, 1);
        assert_eq!(breaker.outage(), None);
    }

    #[test]
    fn it_takes_many_failing_tenants_to_stop_a_worker() {
        let (mut breaker, failure) =
            (Breaker::default(), Outcome::Retry { after: None, error: String::new() });
        for n in 0..1_000 {
            breaker.record_of_tenant(&(n % 19).to_string(), (&failure, 1), Timestamp(0));
        }
        assert_eq!(breaker.outage(), None);
        breaker.record_of_tenant("another", (&failure, 1), Timestamp(0));
        assert!(breaker.outage().is_some());
    }
}
