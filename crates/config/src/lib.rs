//! Internal to Offramp: reading and checking the configuration.
