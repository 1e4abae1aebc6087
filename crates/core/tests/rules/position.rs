//! Tests that no commit passes an unfinished message, and that a restart from any commit finds all
//! unfinished messages again.

use std::collections::BTreeSet;

use offramp_core::{Cursor, Offset, Order, Outcome, Token};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::cursor::{END, logs, read, read_the_rest};
use crate::queue::{TestQueue, message, rules, settings, staged};

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn reopening_from_any_progress_reads_every_unfinished_message(
        log in logs(),
        steps in vec((1..25i64, any::<bool>(), any::<u128>()), 1..12),
        room in prop::option::of(1..5usize),
    ) {
        let mut queue = TestQueue::new(settings(Order::None));
        let mut cursor = Cursor::open(&staged(0).unread, &rules(), Token(1));
        let mut unfinished = log.clone();
        let (mut running, mut position, mut last) = (Vec::new(), 0, None);
        for (length, is_staged, finishing) in steps {
            let offsets = read(&mut cursor, &log, length);
            let entries = Vec::from_iter(offsets.iter().copied().map(message));
            if is_staged && !entries.is_empty() {
                let index = queue.index(&entries);
                queue.announce(cursor.unread_offsets(), vec![index]);
                running.extend(offsets);
            } else {
                queue.set_aside(cursor.next(), &entries);
            }
            last = queue.decide().progress.pop().or(last);
            for offset in running.extract_if(.., |offset| finishing >> *offset & 1 == 1) {
                queue.report(offset, Outcome::Done);
                unfinished.remove(&offset);
            }
            // This waits long enough for mostly finished batches to be copied.
            last = queue.wait(1_000).progress.pop().or(last);
            let now = last.as_ref().expect("reading is progress").unfinished.position();
            assert!(position <= now && now <= unfinished.first().copied().unwrap_or(END));
            position = now;
        }

        let mut committed = last.expect("there was a step").unfinished;
        room.into_iter().for_each(|room| committed.offsets.join_highest(room));
        assert_eq!(committed.position(), position);
        let again = read_the_rest(&mut Cursor::open(&committed, &rules(), Token(2)), &log);
        let again = BTreeSet::from_iter(again);
        assert!(again.is_superset(&unfinished), "{:?} are skipped", &unfinished - &again);
        assert!(room.is_some() || again == unfinished, "{:?} repeat", &again - &unfinished);
    }
}

#[test]
fn what_finished_above_a_straggler_is_not_left() {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&[0, 1, 2, 3, 4].map(message));
    [0, 2, 4].into_iter().for_each(|offset| queue.report(offset, Outcome::Done));
    let progress = queue.wait(1_000).progress.remove(0);
    assert_eq!(progress.unfinished.offsets.ranges(), [1..2, 3..4, 5..Offset::MAX]);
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
