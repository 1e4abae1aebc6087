//! Tests that a cursor reads each unfinished record exactly once.

use std::collections::BTreeSet;

use offramp_core::{
    Cursor, LookAheadCommit, Offset, Offsets, Priority, PriorityRules, Token, UnfinishedOffsets,
};
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;

use crate::queue::rules;

pub const END: Offset = 90;

/// The offsets that have a record. The others are transaction markers, or were compacted.
pub fn logs() -> impl Strategy<Value = BTreeSet<Offset>> {
    btree_set(0..END, 0..80)
}

fn unfinished_sets() -> impl Strategy<Value = Offsets> {
    (logs(), 0..=END).prop_map(|(single, rest)| {
        single.into_iter().map(|at| at..at + 1).chain(Some(rest..Offset::MAX)).collect()
    })
}

/// Reads on by `length` offsets, and returns the records that the cursor wants. A record's priority
/// is its offset modulo three.
pub fn read(cursor: &mut Cursor, log: &BTreeSet<Offset>, length: Offset) -> Vec<Offset> {
    let (start, end) = (cursor.next().min(END), END.min(cursor.next() + length));
    let is_wanted = |&offset: &Offset| cursor.wants(offset, |_| Priority(offset as u8 % 3));
    let wanted = Vec::from_iter(log.range(start..end).copied().filter(is_wanted));
    cursor.advance(end, wanted.len() as u64);
    wanted
}

pub fn read_the_rest(cursor: &mut Cursor, log: &BTreeSet<Offset>) -> Vec<Offset> {
    let mut wanted = Vec::new();
    while cursor.unread(END) > 0 {
        let before = cursor.next();
        wanted.extend(read(cursor, log, 7));
        assert!(cursor.next() > before, "the cursor stalls");
    }
    wanted
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn it_reads_what_was_unfinished_and_nothing_else(log in logs(), offsets in unfinished_sets()) {
        let expected = Vec::from_iter(log.iter().copied().filter(|&at| offsets.contains(at)));
        let unfinished = UnfinishedOffsets { offsets, ..Default::default() };
        let mut cursor = Cursor::open(&unfinished, &rules(), Token(1));
        assert_eq!(cursor.unread(END), unfinished.offsets.count_below(END));
        assert_eq!(read_the_rest(&mut cursor, &log), expected);
    }

    #[test]
    fn a_commit_of_version_0_1_repeats_no_record_that_its_own_priority_had_finished(
        log in logs(),
        by_priority in vec(unfinished_sets(), 3),
        has_other_rules in any::<bool>(),
    ) {
        let offsets = Offsets::union(&by_priority);
        let set_of = |at: Offset| if has_other_rules { &offsets } else { &by_priority[at as usize % 3] };
        let expected = Vec::from_iter(log.iter().copied().filter(|&at| set_of(at).contains(at)));
        let look_ahead = Some(LookAheadCommit { rules_hash: LookAheadCommit::hash(&rules()), by_priority });
        let unfinished = UnfinishedOffsets { offsets, look_ahead, ..Default::default() };
        let rules = PriorityRules { header: has_other_rules.then(|| "other".into()), ..rules() };
        let mut cursor = Cursor::open(&unfinished, &rules, Token(1));
        assert_eq!(read_the_rest(&mut cursor, &log), expected);
    }
}
