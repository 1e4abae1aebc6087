//! A consumer that reads and writes a group's offsets without ever joining it.
//!
//! The admin interface can do the same, but crashes when the coordinator comes and goes.

use std::sync::{Mutex, PoisonError};

use rdkafka::ClientConfig;
use rdkafka::bindings::rd_kafka_t;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;

use crate::Error;
use crate::admin::hear_complaints;
use crate::client::{LastError, creation_error};

/// Holds its consumer until it is dropped.
pub(crate) struct OffsetClient {
    consumer: Option<BaseConsumer<LastError>>,
    denied: Mutex<bool>,
}

impl OffsetClient {
    pub fn new(config: &ClientConfig, group: &str) -> Result<Self, Error> {
        let mut config = config.clone();
        config
            .set("group.id", group)
            .set("enable.auto.commit", "false")
            .remove("group.instance.id");
        // How long a commit waits for a coordinator. One that was given up on must not go out later.
        config.set("session.timeout.ms", "3000").set("heartbeat.interval.ms", "1000");
        let consumer = config.create_with_context(LastError::default()).map_err(creation_error)?;
        Ok(Self { consumer: Some(consumer), denied: Mutex::new(false) })
    }

    pub fn native(&self) -> *mut rd_kafka_t {
        self.consumer().client().native_ptr()
    }

    /// Whether Kafka has refused to name the group's coordinator, which it says once. Requests
    /// then only time out.
    pub fn is_denied(&self) -> bool {
        let mut denied = self.denied.lock().unwrap_or_else(PoisonError::into_inner);
        *denied |=
            hear_complaints(self.consumer()).contains(&RDKafkaErrorCode::GroupAuthorizationFailed);
        *denied
    }

    fn consumer(&self) -> &BaseConsumer<LastError> {
        self.consumer.as_ref().expect("it is taken only when dropped")
    }
}

impl Drop for OffsetClient {
    fn drop(&mut self) {
        // Closing a consumer blocks, and nothing depends on it.
        let consumer = self.consumer.take();
        std::thread::spawn(|| drop(consumer));
    }
}
