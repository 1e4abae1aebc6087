//! Tests that `Offsets` behaves like a plain set of numbers.

use std::collections::BTreeSet;
use std::ops::Range;

use offramp_core::{Offset, Offsets};
use proptest::collection::vec;
use proptest::prelude::*;

fn ranges() -> impl Strategy<Value = Vec<Range<Offset>>> {
    vec((0..100i64, -2..8i64).prop_map(|(start, length)| start..start + length), 0..20)
}

fn plain(ranges: &[Range<Offset>]) -> BTreeSet<Offset> {
    ranges.iter().cloned().flatten().collect()
}

#[track_caller]
fn assert_same(set: &Offsets, expected: &BTreeSet<Offset>) {
    assert!(set.ranges().iter().all(|range| !range.is_empty()));
    assert!(set.ranges().is_sorted_by(|one, next| one.end < next.start));
    assert_eq!(&(-1..120).filter(|&n| set.contains(n)).collect::<BTreeSet<_>>(), expected);
    assert_eq!(set.first(), expected.first().copied());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_union_holds_the_members_of_both(one in ranges(), other in ranges()) {
        let expected = &plain(&one) | &plain(&other);
        assert_same(&Offsets::union([&one.into(), &other.into()]), &expected);
    }

    #[test]
    fn two_sets_combine_as_plain_ones_do(one in ranges(), other in ranges()) {
        let (a, b) = (plain(&one), plain(&other));
        let (one, other) = (Offsets::from(one), Offsets::from(other));
        assert_same(&one.intersection(&other), &(&a & &b));
        assert_same(&one.difference(&other), &(&a - &b));
        assert_same(&one.symmetric_difference(&other), &(&a ^ &b));
        assert_eq!(one.next_from(50), a.range(50..).next().copied());
    }

    #[test]
    fn a_limit_splits_a_set(ranges in ranges(), limit in 0..110i64) {
        let mut lower = plain(&ranges);
        let upper = lower.split_off(&limit);
        let (mut below, mut from) = (Offsets::from(ranges.clone()), Offsets::from(ranges));
        assert_eq!(below.count_below(limit), lower.len() as u64);
        below.remove_from(limit);
        from.remove_below(limit);
        assert_same(&below, &lower);
        assert_same(&from, &upper);
    }

    #[test]
    fn joining_forgets_everything_from_some_offset_upwards(ranges in ranges(), limit in 0..8usize) {
        let exact = Offsets::from(ranges);
        let mut joined = exact.clone();
        joined.join_highest(limit);
        assert_eq!(joined.ranges().len(), exact.ranges().len().min(limit.max(1)));
        let (mut expected, from) = (plain(exact.ranges()), joined.last_start().unwrap_or(0));
        expected.extend(from..exact.ranges().last().map_or(0, |last| last.end));
        assert_same(&joined, &expected);
    }
}
