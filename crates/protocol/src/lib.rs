//! Internal to Offramp: stored and wire formats.
