//! Tests that `reconcile` brings any state of Kafka and Redis into agreement in one step, without
//! skipping a message.

use std::collections::BTreeMap;

use offramp_core::{
    Commit, CommitMetadata, CommitStep, Offset, Offsets, OpenCause, PartitionCheckpoint,
    PartitionFacts, PartitionLog, ReadEnd, Start, Timestamp, TopicId, UnfinishedOffsets, reconcile,
};
use proptest::option;
use proptest::prelude::*;

const ID: TopicId = TopicId([1; 16]);
const END: Offset = 100;
const LOG: PartitionLog = PartitionLog { topic_id: ID, start: 10, end: Some(END) };
const NOTHING: PartitionFacts<'static> =
    PartitionFacts { stored: None, commit: None, checkpoint: None, log: LOG, epoch_ends: None };

fn at(offset: Offset, generation: u32) -> UnfinishedOffsets {
    UnfinishedOffsets::at(offset, generation, ID)
}

fn ours(unfinished: UnfinishedOffsets) -> Commit {
    Commit { offset: unfinished.position(), metadata: Some(CommitMetadata::new("q", unfinished)) }
}

fn foreign(offset: Offset) -> Commit {
    Commit { offset, metadata: None }
}

fn decide(facts: PartitionFacts<'_>) -> CommitStep {
    reconcile("q", Start::Earliest, facts, Timestamp(0))
}

fn step(stored: Option<UnfinishedOffsets>, commit: Option<Commit>) -> CommitStep {
    decide(PartitionFacts { stored: stored.as_ref(), commit: commit.as_ref(), ..NOTHING })
}

/// The position, generation and cause of an opening.
#[track_caller]
fn opening(step: CommitStep) -> (Offset, u32, OpenCause) {
    let CommitStep::Open(state, cause) = step else { panic!("{step:?} opens nothing") };
    (state.unfinished.position(), state.unfinished.generation, cause)
}

fn unfinished_offsets() -> impl Strategy<Value = UnfinishedOffsets> {
    // The position rises with the version, and a generation belongs to one log.
    (0..33u64, 0..5u32).prop_map(|(version, generation)| UnfinishedOffsets {
        version,
        topic_id: TopicId([[0, 1, 1, 2, 1][generation as usize]; 16]),
        ..at(10 + version as Offset / 3 * 10, generation)
    })
}

fn commits() -> impl Strategy<Value = Commit> {
    prop_oneof![
        3 => unfinished_offsets().prop_map(ours),
        1 => (0..12i64, option::of(unfinished_offsets())).prop_map(|(tens, old)| Commit {
            offset: 10 * tens,
            metadata: old.and_then(|old| ours(old).metadata),
        }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2_000, ..crate::seeded() })]

    #[test]
    fn one_step_settles_even_if_a_crash_splits_it(
        stored in option::of(unfinished_offsets()),
        commit in option::of(commits()),
        saved in option::of(unfinished_offsets().prop_map(PartitionCheckpoint::from)),
    ) {
        let (stored, commit, checkpoint) = (stored.as_ref(), commit.as_ref(), saved.as_ref());
        let facts = PartitionFacts { stored, commit, checkpoint, ..NOTHING };
        let state = match decide(facts) {
            CommitStep::Commit => stored.expect("only an open partition rests").clone().into(),
            CommitStep::Open(state, _) => *state,
            other => panic!("{other:?} in a group of our own"),
        };
        let written = ours(state.unfinished.clone());
        let before_commit = PartitionFacts { checkpoint: Some(&state), ..facts };
        let before_opening = PartitionFacts { commit: Some(&written), ..before_commit };
        for resumed in [before_commit, before_opening].map(decide) {
            match resumed {
                CommitStep::Open(same, _) => {
                    prop_assert_eq!(&same.unfinished.offsets, &state.unfinished.offsets);
                }
                _ => prop_assert_eq!(stored, Some(&state.unfinished)),
            }
        }
        let done = PartitionFacts { stored: Some(&state.unfinished), ..before_opening };
        prop_assert_eq!(decide(done), CommitStep::Commit);
    }

    #[test]
    fn a_commit_goes_neither_back_to_an_older_state_nor_to_an_unknown_place(
        stored in option::of(unfinished_offsets()),
        before in unfinished_offsets(),
    ) {
        let next = match step(stored.clone(), Some(ours(before.clone()))) {
            CommitStep::Open(state, _) => state.unfinished,
            _ => stored.clone().unwrap(),
        };
        prop_assert!(next.recency() >= before.recency());
        prop_assert!(next.position() <= END && !next.topic_id.contradicts(ID));
        let known = stored.iter().chain([&before]).map(|old| old.position().min(END));
        prop_assert!(known.chain([LOG.start]).any(|position| position == next.position()));
    }
}

#[test]
fn redis_leads_within_a_generation() {
    for commit in [Some(at(50, 1)), Some(at(20, 1)), Some(at(90, 0)), None] {
        assert_eq!(step(Some(at(50, 1)), commit.map(ours)), CommitStep::Commit);
    }
}

#[test]
fn kafka_leads_when_redis_has_forgotten() {
    let newer = UnfinishedOffsets { version: 9, ..at(50, 1) };
    for stored in [None, Some(at(20, 1)), Some(at(50, 1))] {
        assert_eq!(opening(step(stored, Some(ours(newer.clone())))), (50, 1, OpenCause::StateLost));
    }
    assert_eq!(opening(step(Some(at(70, 1)), Some(ours(at(50, 2))))), (50, 2, OpenCause::Seek));
}

#[test]
fn a_commit_that_a_frozen_committer_has_lowered_yields_to_the_checkpoint() {
    let saved = UnfinishedOffsets { version: 9, committed_ahead: 80, ..at(50, 1) }.into();
    let facts =
        PartitionFacts { commit: Some(&ours(at(20, 1))), checkpoint: Some(&saved), ..NOTHING };
    let CommitStep::Open(state, OpenCause::StateLost) = decide(facts) else { panic!("not opened") };
    assert_eq!((state.unfinished.commit(), state.in_doubt), (80, saved.in_doubt));
}

#[test]
fn the_groups_offsets_decide_against_a_checkpoint_that_has_outlived_them() {
    let facts = PartitionFacts { checkpoint: Some(&at(50, 4).into()), ..NOTHING };
    assert_eq!(opening(decide(facts)), (10, 5, OpenCause::New));
    let moved = PartitionFacts { commit: Some(&foreign(30)), ..facts };
    assert_eq!(opening(decide(moved)), (30, 5, OpenCause::Adopted));
}

#[test]
fn a_foreign_commit_is_adopted_or_honoured() {
    assert_eq!(opening(step(None, Some(foreign(40)))), (40, 0, OpenCause::Adopted));
    for moved in [foreign(40), Commit { offset: 40, ..ours(at(70, 1)) }] {
        assert_eq!(opening(step(Some(at(70, 1)), Some(moved))), (40, 2, OpenCause::Seek));
    }
}

#[test]
fn another_log_starts_a_new_generation() {
    let of_other_topic = UnfinishedOffsets::at(50, 1, TopicId([2; 16]));
    assert_eq!(opening(step(Some(of_other_topic), None)), (10, 2, OpenCause::Recreated));
}

#[test]
fn a_truncated_log_is_read_again_from_where_it_differs() {
    assert_eq!(opening(step(None, Some(ours(at(101, 1))))), (100, 2, OpenCause::Truncated(100)));

    // The log has grown past its old end again, so only the leader epoch shows the truncation.
    let read = UnfinishedOffsets {
        offsets: vec![20..21, 80..Offset::MAX].into(),
        read_end: Some(ReadEnd { offset: 80, leader_epoch: 3 }),
        ..at(0, 1)
    };
    let step = |end| {
        let epoch_ends = Some(&BTreeMap::from([(3, end)]));
        decide(PartitionFacts { stored: Some(&read), epoch_ends, ..NOTHING })
    };
    assert_eq!(step(80), CommitStep::Commit);
    let CommitStep::Open(state, OpenCause::Truncated(60)) = step(60) else { panic!("not noticed") };
    assert_eq!(state.unfinished.offsets, Offsets::from(vec![20..21, 60..Offset::MAX]));
}

#[test]
fn without_the_logs_end_redis_is_still_compared_with_the_commit() {
    let step = |stored, commit| {
        let log = PartitionLog { end: None, ..LOG };
        decide(PartitionFacts { stored: Some(&stored), commit: Some(&commit), log, ..NOTHING })
    };
    assert_eq!(step(at(500, 1), ours(at(50, 1))), CommitStep::Commit);
    assert_eq!(opening(step(at(20, 1), ours(at(50, 1)))), (50, 1, OpenCause::StateLost));
    assert_eq!(step(at(20, 1), foreign(50)), CommitStep::Wait);
}

#[test]
fn start_applies_only_without_any_state() {
    let with = |start| reconcile("q", start, NOTHING, Timestamp(7_000));
    assert_eq!(opening(with(Start::Earliest)), (10, 7, OpenCause::New));
    assert_eq!(opening(with(Start::Latest)), (100, 7, OpenCause::New));
    assert_eq!(with(Start::Committed), CommitStep::NoOffsets);
}

#[test]
fn another_queues_group_is_left_alone() {
    let facts = PartitionFacts { commit: Some(&ours(at(50, 0))), ..NOTHING };
    let step = reconcile("other", Start::Earliest, facts, Timestamp(0));
    assert_eq!(step, CommitStep::Taken("q".into()));
}
