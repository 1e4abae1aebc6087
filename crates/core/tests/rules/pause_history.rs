//! Tests that histories of pauses can be merged in any order without losing or reviving a change.

use std::collections::BTreeSet;

use offramp_core::{Partition, PauseChange, PauseHistory, Scope, Timestamp};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::pauses::scope;

fn tenant(count: u32) -> impl Strategy<Value = String> {
    (0..count).prop_map(|number| number.to_string())
}

fn change() -> impl Strategy<Value = PauseChange> {
    let boundary = |edge| [0, 1].map(|number| (Partition::new("a", number), edge)).into();
    prop_oneof![
        3 => scope().prop_map(PauseChange::Pause),
        3 => scope().prop_map(PauseChange::Resume),
        2 => tenant(3).prop_map(PauseChange::PauseTenant),
        2 => tenant(3).prop_map(PauseChange::ResumeTenant),
        1 => (0..9i64, any::<bool>())
            .prop_map(move |(edge, paused)| PauseChange::Drain { boundary: boundary(edge), paused }),
    ]
}

fn partitions() -> impl Iterator<Item = Partition> {
    ["a", "b"].into_iter().flat_map(|topic| [0, 1].map(|number| Partition::new(topic, number)))
}

/// The history after each of the changes.
fn histories(changes: Vec<PauseChange>) -> Vec<PauseHistory> {
    let mut history = PauseHistory::default();
    let record = |change| {
        history.record(change, Timestamp(0));
        history.clone()
    };
    changes.into_iter().map(record).collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn older_histories_change_nothing_in_whichever_order_they_come(
        (last, all) in vec(change(), 1..12).prop_map(histories).prop_flat_map(|all| {
            (Just(all[all.len() - 1].clone()), Just(all).prop_shuffle())
        }),
    ) {
        let mut merged = PauseHistory::default();
        all.iter().for_each(|history| merged.merge(history));
        prop_assert_eq!(merged, last);
    }

    #[test]
    fn combined_resumes_keep_the_history_short_and_revive_no_pause(
        changes in vec((tenant(60), any::<bool>()), 150..250),
        seed in any::<u64>(),
    ) {
        let (mut history, mut paused, mut all) = (PauseHistory::default(), BTreeSet::new(), vec![]);
        for (name, pauses) in changes {
            history.combine_resumes(history.newest());
            if pauses { paused.insert(name.clone()) } else { paused.remove(&name) };
            let change = if pauses { PauseChange::PauseTenant } else { PauseChange::ResumeTenant };
            history.record(change(name), Timestamp(0));
            prop_assert_eq!(&history.current().1.tenants, &paused);
            prop_assert!(history.changes.len() <= paused.len() + 17);
            all.push(history.clone());
        }
        let mut random = fastrand::Rng::with_seed(seed);
        let mut some = random.choose_multiple(all, 8);
        some.push(history.clone());
        random.shuffle(&mut some);
        let mut merged = PauseHistory::default();
        some.iter().for_each(|history| merged.merge(history));
        prop_assert_eq!(merged, history);
    }

    #[test]
    fn the_partitions_commits_hold_the_whole_history_between_them(changes in vec(change(), 1..12)) {
        let (whole, mut merged) = (histories(changes).pop().unwrap(), PauseHistory::default());
        partitions().for_each(|partition| merged.merge(&whole.of_partition(&partition)));
        prop_assert_eq!(merged, whole);
    }
}

#[test]
fn a_pause_in_an_emptied_redis_joins_those_that_kafka_has() {
    let scope = |topic: &str| Scope { topic: Some(topic.into()), partition: None };
    let (mut in_kafka, mut in_redis) = (PauseHistory::default(), PauseHistory::default());
    in_kafka.record(PauseChange::Pause(scope("a")), Timestamp(1));
    in_redis.record(PauseChange::Pause(scope("b")), Timestamp(2));
    in_redis.merge(&in_kafka);
    assert_eq!(in_redis.current().1.scopes, [scope("a"), scope("b")]);
}

#[test]
fn resumes_in_an_emptied_redis_lift_no_other_tenants_pause() {
    let (mut in_kafka, mut in_redis) = (PauseHistory::default(), PauseHistory::default());
    in_kafka.record(PauseChange::PauseTenant("acme".into()), Timestamp(1));
    for number in 0..100 {
        in_redis.combine_resumes(Timestamp(0));
        in_redis.record(PauseChange::ResumeTenant(number.to_string()), Timestamp(2));
    }
    in_redis.merge(&in_kafka);
    assert_eq!(in_redis.current().1.tenants, ["acme".to_owned()].into());

    in_redis.record(PauseChange::Resume(Scope::default()), Timestamp(3));
    in_redis.merge(&in_kafka);
    assert_eq!((in_redis.changes.len(), in_redis.current().1.is_empty()), (1, true));
}
