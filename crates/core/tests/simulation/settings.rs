//! Random settings of a queue.

use std::time::Duration;

use fastrand::Rng;
use offramp_core::{
    Delivery, Labelling, OnFailure, Order, Priority, RetryPolicy, Rules, Settings, Settling,
};

pub const MAX_STAGED: u64 = 24_000;
pub const MAX_PARKED: u64 = 8_000;
pub const LEVELS: [&str; 4] = ["top", "high", "normal", "low"];

pub fn random(rng: &mut Rng) -> Settings {
    let mut levels = LEVELS.map(String::from).to_vec();
    rng.shuffle(&mut levels);
    levels.truncate(rng.usize(1..=3));
    let count = levels.len() as u8;
    let mapped = rng.bool().then(|| ("a".to_owned(), Priority(rng.u8(..count))));
    Settings {
        delivery: Delivery::AtLeastOnce,
        rules: Rules {
            levels,
            default: Priority(rng.u8(..count)),
            header: (rng.u8(..5) > 0).then(|| "priority".to_owned()),
            topics: mapped.into_iter().collect(),
            ..Rules::default()
        },
        order: [Order::None, Order::None, Order::Auto, Order::Key, Order::Partition]
            [rng.usize(..5)],
        retry: RetryPolicy {
            max_attempts: rng.u32(0..4),
            backoff: Duration::from_millis(200),
            max_backoff: Duration::from_secs(2),
            max_retry_after: Duration::from_secs(60),
            on_failure: if rng.bool() { OnFailure::Hold } else { OnFailure::DeadLetter },
        },
        lease: Duration::from_secs(1),
        settling: Settling {
            settle: Duration::from_millis(rng.u64(..3_000)),
            outlives_worker: rng.bool(),
        },
        weighted: rng.u8(..5) == 0,
        rate_limited: rng.u8(..5) == 0,
    }
}

pub fn labelling(settings: &Settings) -> Labelling {
    Labelling::new(settings.rules.clone(), settings.order, Delivery::AtLeastOnce)
}
