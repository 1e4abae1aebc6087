//! Tests that no commit passes an unfinished message, and that a restart from any commit finds all
//! unfinished messages again.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{BatchIndex, Cursors, IndexEntry, Offset, Order, Outcome, Token};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::cursors::{END, any_cursor_rules, fresh, logs, read, read_the_rest, reads};
use crate::queue::{TestQueue, message, settings};

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn reopening_from_any_progress_stages_every_unfinished_message(
        log in logs(),
        first in any_cursor_rules(),
        steps in vec(
            (reads(), prop::option::weighted(0.1, any_cursor_rules()), any::<u128>()),
            1..12,
        ),
        room in prop::option::of(1..5usize),
        other in prop::option::of(any_cursor_rules()),
    ) {
        let mut queue = TestQueue::new(settings(Order::None));
        let (mut cursors, mut cursor_rules) = (fresh(&first), first);
        let mut unfinished: BTreeSet<Offset> = log.keys().copied().collect();
        let (mut running, mut position, mut last) = (Vec::new(), 0, None);
        for (how, change, finishing) in steps {
            cursor_rules = change.unwrap_or(cursor_rules);
            cursors.relabel(&cursor_rules);
            let mut batches = BTreeMap::<_, BatchIndex>::new();
            for (offset, label, cursor_rules) in read(&mut cursors, &log, how) {
                let (hash, cursor) =
                    (cursor_rules.hash(), (!cursor_rules.single_cursor).then_some(label.priority));
                let index = batches.entry((hash, cursor)).or_insert_with(|| BatchIndex {
                    rules_hash: hash,
                    levels: cursor_rules.rules.levels,
                    ..queue.index(&[])
                });
                let ordinal = index.entries.len() as u16;
                index.entries.push(IndexEntry {
                    ordinal,
                    priority: label.priority,
                    ..message(offset)
                });
                running.push(offset);
            }
            queue.announce(cursors.unstaged(), batches.into_values().collect());
            last = queue.decide().progress.pop().or(last);
            for offset in running.extract_if(.., |offset| finishing >> *offset & 1 == 1) {
                queue.report(offset, Outcome::Done);
                unfinished.remove(&offset);
            }
            // This waits long enough for mostly finished batches to be copied.
            last = queue.wait(1_000).progress.pop().or(last);
            let now = last.as_ref().expect("staging is progress").unfinished.position();
            assert!(position <= now && now <= unfinished.first().copied().unwrap_or(END));
            position = now;
        }

        let mut committed = last.expect("there was a step").unfinished;
        room.into_iter().for_each(|room| {
            committed.by_cursor.iter_mut().for_each(|left| left.join_highest(room))
        });
        assert_eq!(committed.position(), position);
        let mut reopened = Cursors::open(&committed, &other.unwrap_or(cursor_rules), Token(2));
        let staged = read_the_rest(&mut reopened, &log);
        let again: BTreeSet<_> = staged.iter().map(|(offset, ..)| *offset).collect();
        assert_eq!(again.len(), staged.len());
        assert!(again.is_superset(&unfinished), "{:?} are skipped", &unfinished - &again);
    }
}

#[test]
fn what_finished_above_a_straggler_is_not_left() {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&[0, 1, 2, 3, 4].map(message));
    [0, 2, 4].into_iter().for_each(|offset| queue.report(offset, Outcome::Done));
    let progress = queue.wait(1_000).progress.remove(0);
    assert_eq!(progress.unfinished.by_cursor[0].ranges(), [1..2, 3..4, 5..Offset::MAX]);
    assert_eq!(progress.holder.map(|holder| holder.offset), Some(1));
}

#[test]
fn a_clock_that_is_set_back_does_not_suspend_progress() {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&[message(0)]);
    queue.now.0 -= 3_600_000;
    queue.report(0, Outcome::Done);
    assert_eq!(queue.decide().progress[0].unfinished.position(), 1);
}
