//! How long a failed message waits.

use std::time::Duration;

use crate::RetryPolicy;

impl RetryPolicy {
    pub(crate) fn is_exhausted(&self, attempts: u32) -> bool {
        self.max_attempts != 0 && attempts >= self.max_attempts
    }

    /// The wait after `attempts` failures. `jitter`, from 0 to 1, adds up to a quarter, so that
    /// messages that failed together do not return together. At `max_backoff` it takes away instead.
    pub(crate) fn wait(&self, attempts: u32, jitter: f64) -> Duration {
        let doubled = self.backoff.saturating_mul(1 << attempts.saturating_sub(1).min(31));
        let base = doubled.min(self.max_backoff);
        let spread = (base / 4).mul_f64(jitter);
        match base.checked_add(spread) {
            Some(wait) if wait <= self.max_backoff => wait,
            _ => (base - spread).max(self.backoff.min(base)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OnFailure;

    #[test]
    fn waits_double_and_stay_between_backoff_and_max_backoff() {
        let policy = RetryPolicy {
            max_attempts: 0,
            backoff: Duration::from_secs(4),
            max_backoff: Duration::from_secs(60),
            on_failure: OnFailure::DeadLetter,
        };
        let waits = |jitter| [1, 2, 3, 5, u32::MAX].map(|n| policy.wait(n, jitter).as_secs());
        assert_eq!(waits(0.0), [4, 8, 16, 60, 60]);
        assert_eq!(waits(1.0), [5, 10, 20, 45, 45]);
        assert!(!policy.is_exhausted(u32::MAX));
    }
}
