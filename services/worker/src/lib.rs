//! Handles the messages of an Offramp queue.
//!
//! A worker claims runs from Redis, calls the handler and reports each message's outcome. It never
//! talks to Kafka.

#![warn(missing_docs, missing_debug_implementations)]

mod api;
mod engine;
mod handlers;
mod message;

pub use api::config::Config;
pub use api::consumer::{Consumer, Job};
pub use api::control::{Control, SeekTo};
pub use api::decode::{Decode, FromMessage, Json, Key};
pub use api::error::Error;
pub use api::events::Event;
pub use api::failure::Failure;
pub use api::function::{BatchResult, Handler};
pub use api::intercept::Interceptor;
pub use api::worker::{Metrics, Worker};
#[doc(hidden)]
pub use handlers::{check, reach_http, serve};
pub use message::Message;
