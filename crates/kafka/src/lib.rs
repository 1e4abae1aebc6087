//! Offramp's view of Kafka, and the only user of rdkafka. Internal: nothing here is a stable API.

mod client;
mod error;
mod producer;

pub use error::Error;
pub use producer::{Confirmation, Outgoing, Producer, RECORD_LIMIT_BYTES, Written};
