//! Tests that `reconcile` brings any state of Kafka and Redis into agreement in one step, without
//! skipping a message.

use offramp_core::{
    Commit, CommitMetadata, CommitStep, PartitionFacts, PartitionLog, Start, TopicId,
    UnfinishedOffsets, reconcile,
};
use proptest::option;
use proptest::prelude::*;

const END: i64 = 8;
const LOG: PartitionLog = PartitionLog { topic_id: TopicId([1; 16]), start: 2, end: Some(END) };

fn unfinished_offsets() -> impl Strategy<Value = UnfinishedOffsets> {
    (0..10i64, 0..3u32, prop::sample::select(&[0, 1, 1, 1, 2][..])).prop_map(
        |(offset, generation, id)| UnfinishedOffsets::at(offset, generation, TopicId([id; 16])),
    )
}

fn ours(unfinished: UnfinishedOffsets) -> Commit {
    Commit { offset: unfinished.position(), metadata: Some(CommitMetadata::new("q", unfinished)) }
}

fn commits() -> impl Strategy<Value = Commit> {
    prop_oneof![
        3 => unfinished_offsets().prop_map(ours),
        1 => (0..10i64, option::of(unfinished_offsets()))
            .prop_map(|(offset, old)| Commit {
                offset,
                metadata: old.and_then(|old| ours(old).metadata),
            }),
    ]
}

fn step(stored: &Option<UnfinishedOffsets>, commit: &Option<Commit>) -> CommitStep {
    reconcile(
        "q",
        Start::Earliest,
        PartitionFacts { stored: stored.as_ref(), commit: commit.as_ref(), log: LOG },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2_000, ..crate::seeded() })]

    #[test]
    fn one_step_settles_even_if_a_crash_splits_it(
        stored in option::of(unfinished_offsets()),
        commit in option::of(commits()),
    ) {
        let unfinished = match step(&stored, &commit) {
            CommitStep::Nothing => stored.clone().expect("only an open partition rests"),
            CommitStep::Commit(unfinished) => unfinished,
            CommitStep::Open(unfinished, _) => {
                let resumed = step(&stored, &Some(ours(unfinished.clone())));
                assert!(
                    matches!(&resumed, CommitStep::Open(same, _) if *same == unfinished),
                    "{resumed:?}"
                );
                unfinished
            }
            other => panic!("{other:?} in a group of our own"),
        };
        assert_eq!(step(&Some(unfinished.clone()), &Some(ours(unfinished))), CommitStep::Nothing);
    }

    #[test]
    fn a_commit_never_goes_back_within_a_generation_nor_to_an_unknown_place(
        stored in option::of(unfinished_offsets()),
        before in unfinished_offsets(),
    ) {
        if let CommitStep::Commit(next) | CommitStep::Open(next, _) =
            step(&stored, &Some(ours(before.clone())))
        {
            assert!((next.generation, next.position()) >= (before.generation, before.position()));
            assert!(next.position() <= END && !next.topic_id.contradicts(LOG.topic_id));
            // In a truncated log, reading resumes at the first unfinished record that is left.
            let resumes = |old: &UnfinishedOffsets| {
                old.furthest() > END && next.position() == old.position().clamp(LOG.start, END)
            };
            let is_known = next == before || Some(&next) == stored.as_ref();
            assert!(
                is_known
                    || next.position() == LOG.start
                    || stored.iter().chain([&before]).any(resumes)
            );
        }
    }
}
