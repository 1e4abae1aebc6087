//! Scenarios with real processes against real servers, a module for each theme.

mod harness;
