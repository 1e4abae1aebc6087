//! Tests of the checkpoint: its changes, the journal that feeds it, and the terms that guard it.

use std::sync::Arc;

use offramp_core::{
    Checkpoint, JournalEntry, JournalFollower, Offset, Offsets, Partition, PartitionCheckpoint,
    RetryState, Terms, Token, UnfinishedOffsets,
};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

fn state() -> impl Strategy<Value = PartitionCheckpoint> {
    let offsets =
        || vec(0..40i64, 0..20).prop_map(|of| Offsets::from_iter(of.iter().map(|&n| n..n + 1)));
    let history =
        (1..3u32).prop_map(|attempts| RetryState { attempts, ..Default::default() }.into());
    (offsets(), offsets(), btree_map(0..40i64, history, 0..6), 0..3u64).prop_map(
        |(offsets, in_doubt, histories, version)| {
            let offsets = Offsets::union([&offsets, &Offsets::from_start(40)]);
            let unfinished = UnfinishedOffsets { offsets, version, ..Default::default() };
            PartitionCheckpoint { unfinished, in_doubt, histories: Arc::new(histories) }
        },
    )
}

fn checkpoint() -> impl Strategy<Value = Checkpoint> {
    let partition = (0..3).prop_map(|number| Partition::new("t", number));
    btree_map(partition, state().prop_map(Arc::new), 0..3)
        .prop_map(|partitions| Checkpoint { partitions, ..Checkpoint::default() })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_change_turns_one_checkpoint_into_the_other(mut old in checkpoint(), new in checkpoint()) {
        old.apply(new.change_since(&old));
        prop_assert_eq!(&old, &new);
        prop_assert_eq!(new.change_since(&old), Default::default());
    }

    #[test]
    fn a_follower_has_the_last_state_or_none(states in vec((state(), 0..8u8), 1..8)) {
        let (partition, mut follower) = (Partition::new("t", 0), JournalFollower::default());
        let (mut before, mut is_complete) = (None::<(Token, PartitionCheckpoint)>, true);
        for (id, (state, luck)) in (1..).map(Token).zip(states) {
            // The prioritizer starts again from a whole state, or an entry gets lost.
            let (follows, old) = before.filter(|_| luck > 1).unzip();
            let change = state.change_since(&old.unwrap_or_default());
            is_complete = luck != 7 && (is_complete || follows.is_none());
            if luck != 7 {
                follower.apply(JournalEntry { partition: partition.clone(), id, follows, change });
                let found = follower.state(&partition, &state.unfinished);
                prop_assert_eq!(found.as_deref(), is_complete.then_some(&state));
            }
            before = Some((id, state));
        }
    }

    #[test]
    fn truncation_keeps_what_lies_below_it_and_nothing_else(before in state(), at in 0..45i64) {
        let mut state = before.clone();
        state.truncate(at);
        for offset in 0..50 {
            let is_kept = offset < at;
            let history = before.histories.get(&offset).filter(|_| is_kept);
            prop_assert_eq!(state.histories.get(&offset), history);
            prop_assert_eq!(state.in_doubt.contains(offset), is_kept && before.in_doubt.contains(offset));
            prop_assert_eq!(state.unfinished.contains(offset), !is_kept || before.unfinished.contains(offset));
        }
    }
}

#[test]
fn a_newer_commit_and_an_older_checkpoint_give_what_both_know() {
    let unfinished = |version, offsets: Vec<_>| UnfinishedOffsets {
        version,
        offsets: offsets.into(),
        ..Default::default()
    };
    let histories = [1, 5].map(|offset| (offset, Arc::default())).into();
    let exact = unfinished(1, vec![1..2, 5..6, 9..Offset::MAX]);
    let saved = PartitionCheckpoint { histories: Arc::new(histories), ..exact.into() };

    let state =
        PartitionCheckpoint::newest(Some(&saved), &unfinished(2, vec![3..4, 5..Offset::MAX]));
    assert_eq!(state.unfinished, unfinished(2, vec![5..6, 9..Offset::MAX]));
    assert_eq!(Vec::from_iter(state.histories.keys()), [&5]);

    // After a restart, offset 5 may have run again, and then the later ones of its key must too.
    let restarted = unfinished(UnfinishedOffsets::RESTART_STEP, vec![3..4, 5..Offset::MAX]);
    assert_eq!(PartitionCheckpoint::newest(Some(&saved), &restarted).unfinished, restarted);
}

#[test]
fn the_term_that_began_last_comes_first_and_ends_at_a_missing_record() {
    let mut terms = Terms::default();
    let records = [(1, 0), (1, 1), (2, 0), (2, 1), (1, 2), (2, 3), (3, 1)];
    for (offset, (term, number)) in (0..).zip(records) {
        terms.add(offset, Token(term), number, (term, number));
    }
    let read = Vec::from_iter(terms.newest_first().map(Vec::from_iter));
    assert_eq!(read, [vec![(2, 1)], vec![(1, 1), (1, 2)]]);
}
