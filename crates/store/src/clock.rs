//! An estimate of Redis's clock, updated from the time that every script returns. All services use
//! Redis's time, so that their own clocks need not agree.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use offramp_core::Timestamp;

/// The time that Redis last reported, and the local instant at which that reply arrived.
#[derive(Debug)]
pub(crate) struct Clock(Mutex<(Duration, Instant)>);

impl Default for Clock {
    fn default() -> Self {
        let local = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Mutex::new((local, Instant::now())))
    }
}

impl Clock {
    pub fn set(&self, micros: u64) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) =
            (Duration::from_micros(micros), Instant::now());
    }

    pub fn now(&self) -> Timestamp {
        let (shown, heard) = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Timestamp((shown + heard.elapsed()).as_millis() as u64)
    }
}
