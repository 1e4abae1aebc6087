//! Internal to Offramp: signals, health and telemetry of a process.
