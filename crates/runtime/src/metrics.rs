//! Prometheus metrics that many services and queues in one process share.

use std::any::Any;
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use prometheus_client::encoding::EncodeMetric;
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use crate::Histogram;
use crate::health::lock;

/// A counter, which grows with `inc()` and `inc_by(n)`.
pub type Counter = prometheus_client::metrics::counter::Counter;
/// A gauge of floating-point values, which is changed with `set(value)`.
pub type Gauge = prometheus_client::metrics::gauge::Gauge<f64, AtomicU64>;

type Labels = Vec<(String, String)>;

/// A registry that returns the same metric for the same name and labels. A look-up takes a lock, so
/// keep the result. Names gain the prefix `offramp_`, and counters the suffix `_total`.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<Families>>);

#[derive(Default)]
struct Families {
    registry: Registry,
    by_name: HashMap<String, Box<dyn Any + Send>>,
}

impl Metrics {
    pub fn counter(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Counter {
        self.get(name, help, labels)
    }

    pub fn gauge(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Gauge {
        self.get(name, help, labels)
    }

    pub fn histogram(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Histogram {
        self.get(name, help, labels)
    }

    /// The gauge that shows whether this replica is active, for a service that has only one active
    /// replica for each queue.
    pub fn leading(&self, service: &str, queue: &str) -> Gauge {
        let labels = [("service", service), ("queue", queue)];
        self.gauge("leading", "1 if this replica is the active one, 0 if it stands by", &labels)
    }

    /// Creates and sets a gauge in one step, so that no scrape sees its initial 0.
    pub fn set_gauge(&self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        self.with(name, help, |family: &Family<Labels, Gauge>| {
            family.get_or_create(&label_set(labels)).set(value);
        });
    }

    /// Takes away a gauge whose value is no longer known.
    pub fn remove_gauge(&self, name: &str, labels: &[(&str, &str)]) {
        self.with(name, "", |family: &Family<Labels, Gauge>| family.remove(&label_set(labels)));
    }

    /// Everything, in the OpenMetrics text format.
    pub fn render(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &lock(&self.0).registry)
            .expect("writing to a string cannot fail");
        text
    }

    fn get<M>(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> M
    where
        M: EncodeMetric + TypedMetric + Clone + Debug + Default + Send + Sync + 'static,
    {
        self.with(name, help, |family: &Family<_, M>| {
            family.get_or_create(&label_set(labels)).clone()
        })
    }

    /// Runs `act` on the named family with the registry locked, so that no scrape runs meanwhile.
    fn with<M, T>(&self, name: &str, help: &str, act: impl FnOnce(&Family<Labels, M>) -> T) -> T
    where
        M: EncodeMetric + TypedMetric + Clone + Debug + Default + Send + Sync + 'static,
    {
        let name = format!("offramp_{name}");
        let Families { registry, by_name } = &mut *lock(&self.0);
        let family = by_name.entry(name).or_insert_with_key(|name| {
            let family = Family::<Labels, M>::default();
            registry.register(name, help.trim_end_matches('.'), family.clone());
            Box::new(family)
        });
        act(family.downcast_ref().expect("one kind for each name"))
    }
}

fn label_set(labels: &[(&str, &str)]) -> Labels {
    // The encoder does not escape label values.
    let escape = |v: &str| v.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let mut labels: Labels = labels.iter().map(|&(k, v)| (k.to_owned(), escape(v))).collect();
    labels.sort();
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn services_share_a_metric_by_name_and_labels() {
        let metrics = Metrics::default();
        metrics.counter("done", "Done", &[("queue", "a"), ("level", "x")]).inc_by(2);
        metrics.counter("done", "Done", &[("level", "x"), ("queue", "a")]).inc();
        metrics.gauge("ready", "Ready", &[("queue", "a\"\n")]).set(1.5);
        let text = metrics.render();
        assert!(text.contains("offramp_done_total{level=\"x\",queue=\"a\"} 3\n"), "{text}");
        assert!(text.contains("offramp_ready{queue=\"a\\\"\\n\"} 1.5\n"), "{text}");
        assert_eq!(text.matches("# TYPE offramp_done ").count(), 1);
    }
}
