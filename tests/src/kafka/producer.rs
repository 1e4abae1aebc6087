use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rdkafka::error::KafkaError;
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{ClientConfig, ClientContext};

use super::Record;
use crate::wait;

/// Keeps the order of its records, and places keys as Java does.
pub struct Producer(ThreadedProducer<Failures>);

#[derive(Default)]
struct Failures(Mutex<Vec<KafkaError>>);

impl ClientContext for Failures {}

impl ProducerContext for Failures {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.0.lock().unwrap().push(error.clone());
        }
    }
}

impl Producer {
    pub(super) fn new(mut config: ClientConfig, properties: &[(&str, &str)]) -> Self {
        config.set("partitioner", "murmur2_random").set("max.in.flight", "1").set("linger.ms", "1");
        for (key, value) in properties {
            config.set(*key, *value);
        }
        let producer: ThreadedProducer<_> =
            config.create_with_context(Failures::default()).unwrap();
        if config.get("transactional.id").is_some() {
            producer.init_transactions(wait::patience()).unwrap();
        }
        Self(producer)
    }

    /// Returns when the broker has them all.
    #[track_caller]
    pub fn send(&self, topic: &str, records: impl IntoIterator<Item = Record>) {
        records.into_iter().for_each(|record| self.enqueue(topic, &record));
        self.flush();
    }

    /// Sends without waiting. [`flush`](Self::flush) reports failures.
    pub fn enqueue(&self, topic: &str, record: &Record) {
        let mut outgoing = BaseRecord::<[u8], [u8]>::to(topic);
        outgoing.key = record.key.as_deref();
        outgoing.payload = record.value.as_deref();
        outgoing.partition = record.partition;
        outgoing.timestamp = record.timestamp_ms;
        outgoing.headers = record.native_headers();
        while let Err((error, returned)) = self.0.send(outgoing) {
            assert_eq!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::QueueFull), "{error}");
            thread::sleep(Duration::from_millis(2));
            outgoing = returned;
        }
    }

    #[track_caller]
    pub fn flush(&self) {
        wait::until("the broker to confirm every record", || self.0.in_flight_count() == 0);
        let failures = std::mem::take(&mut *self.0.context().0.lock().unwrap());
        assert!(failures.is_empty(), "{} records failed: {}", failures.len(), failures[0]);
    }

    /// Writes records in a transaction that commits. The producer needs a `transactional.id`.
    pub fn commit(&self, topic: &str, records: impl IntoIterator<Item = Record>) {
        self.commit_after(topic, records, || {});
    }

    /// The same, but the transaction stays open while `meanwhile` runs.
    pub fn commit_after(
        &self,
        topic: &str,
        records: impl IntoIterator<Item = Record>,
        meanwhile: impl FnOnce(),
    ) {
        self.0.begin_transaction().unwrap();
        self.send(topic, records);
        meanwhile();
        self.0.commit_transaction(wait::patience()).unwrap();
    }

    /// Writes records to the log in a transaction that then aborts.
    pub fn abort(&self, topic: &str, records: impl IntoIterator<Item = Record>) {
        self.0.begin_transaction().unwrap();
        self.send(topic, records);
        self.0.abort_transaction(wait::patience()).unwrap();
    }
}
