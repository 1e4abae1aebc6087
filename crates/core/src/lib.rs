//! The rules of an Offramp queue. Internal: nothing here is a stable API.
//!
//! This crate never performs I/O and never reads a clock. Time and randomness arrive as
//! arguments and decisions leave as values, so every rule can be simulated from a seed.

mod settings;

pub use settings::{Delivery, OnFailure, Order, Priority, RetryPolicy, Rules};
