//! Steps that scenarios of several themes share.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use offramp_tests::{Process, Record, Scenario};

pub const MIB: u64 = 1 << 20;

/// Messages of this size make a backlog that is large in bytes, yet quick to handle.
pub const BULKY: usize = 4096;

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn epoch_ms(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis() as i64
}

pub fn produce_bulky(s: &Scenario, numbers: Range<u64>) {
    s.produce_with(numbers, |record| record.padded(BULKY));
}

/// Runs all but the workers, until so many messages wait for one.
#[track_caller]
pub fn stage(s: &Scenario, count: u64) -> Process {
    let process = s.run_without_workers();
    s.await_status(&format!("{count} staged"), |queue| queue.ready + queue.blocked == count);
    process
}

/// Gives the queue the levels high, normal and low, by the header `priority`.
pub fn use_priorities(s: &Scenario) {
    s.set("priority.header", "priority");
}

/// Makes a failed message wait for longer than any test.
pub fn park_failures(s: &Scenario) {
    s.set("retry.backoff", "1h").set("retry.max_backoff", "1h");
}

/// Records with every mix of null, empty and binary keys and values.
pub fn odd_records() -> Vec<Record> {
    let kinds = [None, Some(Vec::new()), Some(b"\0\xff\r\n%+ \x80".to_vec())];
    let with_key = |key: &Option<Vec<u8>>| {
        kinds.clone().map(|value| Record { key: key.clone(), value, ..Record::default() })
    };
    kinds.iter().flat_map(with_key).collect()
}

/// A record whose headers repeat, are null or empty, and are not UTF-8.
pub fn odd_headers(number: u64) -> Record {
    Record::numbered(number)
        .header("twice", "1")
        .header(b"\xff\xfe name", b"\x80\0 value")
        .null_header("null")
        .header("twice", "a=b&c+d")
        .header("empty", "")
        .header("priority", b"\xff")
        .header("traceparent", b"\xc3\x28")
}
