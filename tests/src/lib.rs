//! Offramp's real processes against real servers.
