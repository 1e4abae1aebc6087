//! Scenarios with real processes against real servers, a module for each theme.

mod budgets;
mod commands;
mod common;
mod crashes;
mod dead_letters;
mod delays;
mod demo;
mod exec;
mod harness;
mod http;
mod offsets;
mod order;
mod outages;
mod priority;
mod problems;
mod rate_limit;
mod rebalances;
mod reconfiguring;
mod records;
mod retries;
mod settings;
mod shutdown;
mod sources;
mod traces;
mod workers;
