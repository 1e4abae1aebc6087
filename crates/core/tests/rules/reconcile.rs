//! From any state of Kafka and Redis, the committer settles at once and skips nothing.

use offramp_core::{Commit, Found, Log, Mark, Standing, Start, Step, TopicId, reconcile};
use proptest::option;
use proptest::prelude::*;

const END: i64 = 8;
const LOG: Log = Log { topic_id: TopicId([1; 16]), start: 2, end: Some(END) };

fn standings() -> impl Strategy<Value = Standing> {
    (0..10i64, 0..3u32, prop::sample::select(&[0, 1, 1, 1, 2][..]))
        .prop_map(|(offset, generation, id)| Standing::at(offset, generation, TopicId([id; 16])))
}

fn ours(standing: Standing) -> Commit {
    Commit { offset: standing.position(), mark: Some(Mark::new("q", standing)) }
}

fn commits() -> impl Strategy<Value = Commit> {
    prop_oneof![
        3 => standings().prop_map(ours),
        1 => (0..10i64, option::of(standings()))
            .prop_map(|(offset, old)| Commit { offset, mark: old.and_then(|old| ours(old).mark) }),
    ]
}

fn step(stored: &Option<Standing>, commit: &Option<Commit>) -> Step {
    reconcile(
        "q",
        Start::Earliest,
        Found { stored: stored.as_ref(), commit: commit.as_ref(), log: LOG },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2_000, ..crate::seeded() })]

    #[test]
    fn one_step_settles_even_if_a_crash_splits_it(
        stored in option::of(standings()),
        commit in option::of(commits()),
    ) {
        let standing = match step(&stored, &commit) {
            Step::Rest => stored.clone().expect("only an open partition rests"),
            Step::Commit(standing) => standing,
            Step::Open(standing, _) => {
                let resumed = step(&stored, &Some(ours(standing.clone())));
                assert!(matches!(&resumed, Step::Open(same, _) if *same == standing), "{resumed:?}");
                standing
            }
            other => panic!("{other:?} in a group of our own"),
        };
        assert_eq!(step(&Some(standing.clone()), &Some(ours(standing))), Step::Rest);
    }

    #[test]
    fn a_commit_never_goes_back_within_a_generation_nor_to_an_unknown_place(
        stored in option::of(standings()),
        before in standings(),
    ) {
        if let Step::Commit(next) | Step::Open(next, _) = step(&stored, &Some(ours(before.clone()))) {
            assert!((next.generation, next.position()) >= (before.generation, before.position()));
            assert!(next.position() <= END && !next.topic_id.contradicts(LOG.topic_id));
            // In a log that was cut short, it goes on at the first unfinished record that is left.
            let resumes = |old: &Standing| {
                old.furthest() > END && next.position() == old.position().clamp(LOG.start, END)
            };
            let is_known = next == before || Some(&next) == stored.as_ref();
            assert!(is_known || next.position() == LOG.start || stored.iter().chain([&before]).any(resumes));
        }
    }
}
