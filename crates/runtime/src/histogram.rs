//! The Prometheus histogram in which services record durations.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::{MetricType, TypedMetric};

use crate::Gauge;

/// The buckets range from a no-op handler to a day's backlog. The encoder writes `MAX` as `+Inf`.
#[rustfmt::skip]
const BOUNDS_SECONDS: [f64; 22] = [
    0.0001, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
    60.0, 300.0, 900.0, 3600.0, 21_600.0, 86_400.0, f64::MAX,
];

/// Durations, in seconds. Unlike the library's histogram, it can record many equal values at once.
#[derive(Clone, Debug, Default)]
pub struct Histogram(Arc<Buckets>);

#[derive(Debug, Default)]
struct Buckets {
    counts: [AtomicU64; BOUNDS_SECONDS.len()],
    sum: Gauge,
}

impl Histogram {
    pub fn observe(&self, duration: Duration) {
        self.observe_n(duration, 1);
    }

    /// Records `n` equal observations.
    pub fn observe_n(&self, duration: Duration, n: u64) {
        let seconds = duration.as_secs_f64();
        let bucket = BOUNDS_SECONDS.partition_point(|&bound| bound < seconds);
        self.0.counts[bucket].fetch_add(n, Relaxed);
        self.0.sum.inc_by(seconds * n as f64);
    }
}

impl TypedMetric for Histogram {
    const TYPE: MetricType = MetricType::Histogram;
}

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let counts = self.0.counts.iter().map(|count| count.load(Relaxed));
        let buckets: Vec<(f64, u64)> = BOUNDS_SECONDS.into_iter().zip(counts).collect();
        let count = buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<NoLabelSet>(self.0.sum.get(), count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        Self::TYPE
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Metrics;

    #[test]
    fn a_histogram_takes_a_batch_at_once() {
        let metrics = Metrics::default();
        let wait = metrics.histogram("wait_seconds", "Wait", &[("queue", "a")]);
        wait.observe_n(Duration::from_millis(250), 1000);
        wait.observe(Duration::from_secs(100_000));
        let text = metrics.render();
        for line in [
            "offramp_wait_seconds_sum{queue=\"a\"} 100250.0",
            "offramp_wait_seconds_count{queue=\"a\"} 1001",
            "offramp_wait_seconds_bucket{le=\"0.1\",queue=\"a\"} 0",
            "offramp_wait_seconds_bucket{le=\"0.25\",queue=\"a\"} 1000",
            "offramp_wait_seconds_bucket{le=\"+Inf\",queue=\"a\"} 1001",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
        }
    }
}
