//! Offramp's prioritizer: decides what may run next.
