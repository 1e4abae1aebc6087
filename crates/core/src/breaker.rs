//! A circuit breaker that stops a worker from claiming messages while its handler is down.
//!
//! Without it, an outage would use up the attempts of every message in the queue. After enough
//! failures in a row the breaker opens, and the worker claims only single messages, called probes,
//! at growing intervals. The first success closes it again.

use std::time::Duration;

use crate::{Outcome, Timestamp};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// One worker's circuit breaker. `failures` and `successes` count consecutive calls.
#[derive(Debug, Default)]
pub struct Breaker {
    failures: u32,
    successes: u32,
    /// How often the breaker opened and then closed within two probes, which suggests bad messages
    /// rather than an outage. Each time doubles the failures needed to open it, so that a long
    /// series of bad messages does not keep stopping the worker.
    false_alarms: u32,
    outage: Option<HandlerOutage>,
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
/// the same series of bad messages that opened the breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Newest,
    Random,
}

impl Breaker {
    /// How many calls must fail in a row before the handler is taken to be down.
    pub(crate) const THRESHOLD: u32 = 20;

    /// Updates the breaker with the outcome of a call. `attempt` counts from 1.
    pub fn record(&mut self, outcome: &Outcome, attempt: u32, now: Timestamp) {
        match outcome {
            // A handler that rejects a message is up and answering.
            Outcome::Done | Outcome::Reject { .. } => self.succeed(),
            // Only a first attempt counts. A message that has failed before is likely to fail
            // again, however healthy the handler is.
            Outcome::Retry { error, .. } if attempt == 1 => self.fail(error, now),
            Outcome::Busy { error, .. } | Outcome::Unreached { error } => self.fail(error, now),
            _ => {}
        }
    }

    pub fn admission(&self, now: Timestamp) -> Admission {
        match &self.outage {
            None => Admission::Everything,
            Some(outage) if now < outage.next_probe => Admission::NothingUntil(outage.next_probe),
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

    fn succeed(&mut self) {
        if self.outage.take().is_some_and(|outage| outage.probes <= 2) {
            self.false_alarms = (self.false_alarms + 1).min(6);
        }
        self.failures = 0;
        self.successes = self.successes.saturating_add(1);
        if self.successes >= Self::THRESHOLD {
            self.false_alarms = 0;
        }
    }

    fn fail(&mut self, error: &str, now: Timestamp) {
        self.successes = 0;
        self.failures = self.failures.saturating_add(1);
        if self.failures >= Self::THRESHOLD << self.false_alarms {
            let new_outage = || HandlerOutage {
                since: now,
                error: String::new(),
                probes: 0,
                next_probe: now + FIRST_PAUSE,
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
        breaker.record(&Outcome::Done, 1, Timestamp(0));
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
    fn a_false_alarm_doubles_the_threshold() {
        let mut breaker = Breaker::default();
        fail(&mut breaker, 20, 1);
        breaker.record(&Outcome::Done, 1, Timestamp(0));
        fail(&mut breaker, 39, 1);
        assert_eq!(breaker.outage(), None);
        fail(&mut breaker, 1, 1);
        assert_eq!(breaker.outage(), Some((Timestamp(0), "HTTP 500")));
    }
}
