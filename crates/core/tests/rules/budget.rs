//! Tests that budgets bound what is stored in Redis, and report it when they hold a partition back.

use offramp_core::{Budget, Limits, Partition, Priority, PriorityRules, Usage, UsageKind};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::queue::rules;

const SHARE: u64 = 1_000;
const MAX_STAGED: u64 = 3 * SHARE;
const MAX_PARKED: u64 = 50_000;
const BATCH: u64 = 100;

fn budget(usage: &[Usage]) -> Budget {
    let rules = PriorityRules { header: Some("priority".into()), ..rules() };
    Budget::new(usage, &rules, Limits { staged: MAX_STAGED, parked: MAX_PARKED, index: 1 << 20 })
}

fn usage(number: i32, account: u8, parked: bool, bytes: u64) -> Usage {
    let level = rules().name(Priority(account)).to_owned();
    Usage {
        partition: Partition::new("t", number),
        level,
        kind: UsageKind::of_batch(parked),
        bytes: bytes as i64,
    }
}

fn usages() -> impl Strategy<Value = Vec<Usage>> {
    let one = (0..3, 0..3u8, any::<bool>(), 0..500u64);
    vec(
        one.prop_map(|(n, account, parked, bytes)| {
            usage(n, account, parked, bytes * if parked { 60 } else { 1 })
        }),
        0..12,
    )
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn greedy_partitions_overshoot_each_share_by_a_batch_at_most(
        turns in vec((0..3, 0..3u8, prop::bool::weighted(0.8)), 1..6),
    ) {
        let mut stored = Vec::new();
        for (number, account, parked) in turns {
            stored.push(usage(number, account, parked, 0));
            while budget(&stored).has_room(&Partition::new("t", number), Priority(account)) {
                stored.last_mut().expect("it was just pushed").bytes += BATCH as i64;
            }
        }
        let total: i64 = stored.iter().map(|usage| usage.bytes).sum();
        assert!(total as u64 <= MAX_PARKED + MAX_STAGED + 3 * BATCH, "{total} bytes are stored");
    }

    #[test]
    fn a_partition_waits_only_in_an_account_that_is_called_full(stored in usages()) {
        let budget = budget(&stored);
        for (number, account) in (0..3).flat_map(|n| rules().priorities().map(move |of| (n, of))) {
            let partition = Partition::new("t", number);
            let has_room = budget.has_room(&partition, account);
            assert!(has_room || budget.is_full(account));
            assert!(has_room || !budget.has_ample_room(&partition, account));
        }
    }

    #[test]
    fn an_account_that_holds_nothing_has_room(mut stored in usages(), account in 0..3u8) {
        stored.retain(|usage| rules().level(&usage.level) != Priority(account));
        assert!(budget(&stored).has_ample_room(&Partition::new("t", 0), Priority(account)));
    }

    #[test]
    fn ingestors_together_take_no_more_than_is_free(used in 0..SHARE, ingestors in 1..9u64) {
        let (mut budget, mut taken) = (budget(&[usage(0, 0, false, used)]), 0);
        budget.divide_among(ingestors);
        while budget.has_room(&Partition::new("t", 1), Priority(0)) {
            budget.spend(&Partition::new("t", 1), Priority(0), 1);
            taken += 1;
        }
        assert!((1..=(SHARE - used).div_ceil(ingestors)).contains(&taken));
    }
}

#[test]
fn parking_past_the_limit_stops_that_partition_and_no_other() {
    let has_room = |parked, number| {
        budget(&[usage(0, 1, true, parked)]).has_room(&Partition::new("t", number), Priority(1))
    };
    assert!(has_room(MAX_PARKED, 0));
    assert!(!has_room(MAX_PARKED + 900, 0));
    assert!(has_room(MAX_PARKED + 900, 1));
}

#[test]
fn a_full_batch_ends_just_under_a_size_class_of_redis() {
    let batch_bytes =
        |staged| Budget::new(&[], &rules(), Limits { staged, parked: 0, index: 0 }).batch_bytes();
    assert_eq!([1 << 30, 4 << 20, 3 << 20].map(batch_bytes), [252 << 10, 126 << 10, 63 << 10]);
}
