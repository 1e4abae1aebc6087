//! Handles the messages of an Offramp queue.
//!
//! A worker claims runs from Redis, calls the handler and reports each message's outcome. It never
//! talks to Kafka.

mod engine;
mod handlers;
mod message;

#[doc(hidden)]
pub use handlers::{check, reach_http, serve};
