//! How a worker answers a handler in trouble: it stops claiming while every call fails, and spaces
//! its calls while many are answered "busy".
//!
//! With tenants the prioritizer does both for each tenant, and the worker stops only for trouble
//! that is common to many.

use offramp_core::{Breaker, Outcome, Pace, Report, Throttle, Timestamp};

use crate::message::Message;

#[derive(Default)]
pub(super) struct BackingOff {
    pub breaker: Breaker,
    throttle: Throttle,
    pace: Pace,
}

impl BackingOff {
    /// Takes the outcomes of one slot. With `is_one_call` they are of a batch, which a server takes
    /// or refuses as one request.
    #[inline]
    pub fn record(&mut self, outcomes: &[(Message, Outcome)], is_one_call: bool, now: Timestamp) {
        let called = outcomes.iter().filter(|(message, _)| message.micros != Report::NO_CALL);
        for (number, (message, outcome)) in called.enumerate() {
            match message.fetched.tenant(message.position) {
                Some(of) => self.breaker.record_of_tenant(of, (outcome, message.attempt()), now),
                None => {
                    self.breaker.record(outcome, message.attempt(), now);
                    if number == 0 || !is_one_call {
                        self.throttle.record(outcome, now);
                    }
                }
            }
        }
    }

    /// When the next call may start, if calls are spaced.
    #[inline]
    pub fn next_start(&mut self, now: Timestamp) -> Option<Timestamp> {
        Some(self.pace.next_start(self.throttle.rate(now)?, now))
    }

    pub fn note_start(&mut self, now: Timestamp) {
        self.throttle.rate(now).into_iter().for_each(|rate| self.pace.start(rate, now));
    }
}
