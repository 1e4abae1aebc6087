//! The messages for the HTTP handler.

use offramp_tests::Record;

use crate::Mode;

/// Each stretch of so many messages has so many keys of its own. Keys therefore get their last
/// message all through a run, and no later message mends a stale value.
const STRETCH: u64 = 5_000;
const KEYS_IN_STRETCH: u64 = 1_000;
/// One in so many messages holds its key back for a while. That leaves more unfinished stretches
/// than a commit's metadata has room for.
const DELAYED: u64 = 8;
const DELAY: &str = "15s";

pub fn key(number: u64) -> u64 {
    number / STRETCH * KEYS_IN_STRETCH + fastrand::Rng::with_seed(number).u64(..KEYS_IN_STRETCH)
}

pub fn record(number: u64, mode: Mode) -> Record {
    let record = Record::numbered(number).key(key(number).to_string());
    match mode == Mode::AtLeastOnce && number.is_multiple_of(DELAYED) {
        true => record.header("offramp-delay", DELAY),
        false => record,
    }
}
