//! How long a failed message waits before its next attempt. The scheduler asks after each failure.

use std::time::Duration;

use crate::RetryPolicy;

impl RetryPolicy {
    pub(crate) fn is_exhausted(&self, attempts: u32) -> bool {
        self.max_attempts != 0 && attempts >= self.max_attempts
    }

    /// Caps the wait that a handler has asked for. A wait of zero is ignored: servers send it when
    /// they have no opinion, and obeying it would spend all attempts at once.
    pub(crate) fn granted(&self, asked: Option<Duration>) -> Option<Duration> {
        asked.filter(|wait| !wait.is_zero()).map(|wait| wait.min(self.max_retry_after))
    }

    /// The wait after `attempts` failures. `jitter`, from 0 to 1, adds up to a quarter, so that
    /// messages that failed together are not retried together. Where that would exceed
    /// `max_backoff`, the jitter is subtracted instead.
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
            max_retry_after: Duration::from_secs(3600),
            on_failure: OnFailure::DeadLetter,
        };
        let granted = |seconds| policy.granted(Some(Duration::from_secs(seconds)));
        let seconds = [0, 90, 1_798_500_000].map(|asked| granted(asked).map(|wait| wait.as_secs()));
        assert_eq!(seconds, [None, Some(90), Some(3600)]);
        let waits = |jitter| [1, 2, 3, 5, u32::MAX].map(|n| policy.wait(n, jitter).as_secs());
        assert_eq!(waits(0.0), [4, 8, 16, 60, 60]);
        assert_eq!(waits(1.0), [5, 10, 20, 45, 45]);
        assert!(!policy.is_exhausted(u32::MAX));
    }
}
