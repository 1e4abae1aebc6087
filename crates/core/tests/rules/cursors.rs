//! Tests that each record is staged exactly once, whatever the readers do and however the priority
//! rules change.

use std::collections::BTreeMap;

use offramp_core::{
    CursorRules, Cursors, Label, Offset, Priority, PriorityRules, Token, TopicId, UnfinishedOffsets,
};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

pub const TOPIC: &str = "t";
pub const END: Offset = 90;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// The priority header of each record. Absent offsets are transaction markers, or were compacted.
pub type PriorityHeaders = BTreeMap<Offset, &'static str>;

pub fn logs() -> impl Strategy<Value = PriorityHeaders> {
    btree_map(0..END, prop::sample::select(&NAMES[..]), 0..80)
}

pub fn any_cursor_rules() -> impl Strategy<Value = CursorRules> {
    let parts = (Just(NAMES).prop_shuffle(), 1..=4u8, any::<u8>(), prop::bool::weighted(0.3));
    parts.prop_map(|(names, count, default, single_cursor)| {
        let levels = names[..count.into()].iter().map(|name| name.to_string()).collect();
        CursorRules {
            rules: PriorityRules {
                levels,
                default: Priority(default % count),
                ..PriorityRules::default()
            },
            single_cursor,
        }
    })
}

/// One read: which reader, how many offsets, and a bit for each account that has room.
#[derive(Clone, Copy, Debug)]
pub struct ReadStep(usize, Offset, u8);

pub fn reads() -> impl Strategy<Value = ReadStep> {
    (0..8usize, 1..25i64, any::<u8>())
        .prop_map(|(reader, length, room)| ReadStep(reader, length, room))
}

/// The records that a read stages, with their labels and the cursor rules that applied.
pub fn read(
    cursors: &mut Cursors,
    log: &PriorityHeaders,
    how: ReadStep,
) -> Vec<(Offset, Label, CursorRules)> {
    let ReadStep(reader, length, bits) = how;
    let room = |account: Priority| bits & (1 << account.0) != 0;
    let readers = cursors.readers(TOPIC, room).into_iter().flatten();
    let starts: Vec<_> = readers.filter(|&start| start < END).collect();
    let Some(&start) = starts.get(reader % starts.len().max(1)) else { return Vec::new() };
    let (pass, end) = (cursors.begin(TOPIC, start, room), END.min(start + length));
    let mut staged = Vec::new();
    for (&offset, name) in log.range(start..end) {
        let label = |rules: &PriorityRules, topic| rules.label(Some(name.as_bytes()), None, topic);
        let admitted = cursors.admit(&pass, offset, label);
        staged.extend(admitted.map(|of| (offset, of.label, of.cursor_rules.clone())));
    }
    cursors.advance(pass, end);
    staged
}

/// Reads to the end with room in every account, and checks that each read makes progress.
pub fn read_the_rest(
    cursors: &mut Cursors,
    log: &PriorityHeaders,
) -> Vec<(Offset, Label, CursorRules)> {
    let mut staged = Vec::new();
    while cursors.unread(END) > 0 {
        let before = cursors.clone();
        staged.extend(read(cursors, log, ReadStep(0, 7, u8::MAX)));
        assert_ne!(*cursors, before, "the readers stall");
    }
    staged
}

pub fn fresh(cursor_rules: &CursorRules) -> Cursors {
    Cursors::open(&UnfinishedOffsets::at(0, 0, TopicId::default()), cursor_rules, Token(1))
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_record_is_staged_once_and_in_order_under_a_single_cursor(
        log in logs(),
        first in any_cursor_rules(),
        steps in vec((reads(), prop::option::weighted(0.2, any_cursor_rules())), 0..30),
    ) {
        let (mut cursors, mut staged) = (fresh(&first), Vec::new());
        for (how, change) in steps {
            change.iter().for_each(|cursor_rules| cursors.relabel(cursor_rules));
            staged.extend(read(&mut cursors, &log, how));
            assert!(cursors.unread(END) > 0 || staged.len() == log.len());
        }
        staged.extend(read_the_rest(&mut cursors, &log));
        let mut left = log;
        for (offset, _, cursor_rules) in staged {
            assert!(
                !cursor_rules.single_cursor || left.keys().next() == Some(&offset),
                "{offset} overtakes"
            );
            assert!(left.remove(&offset).is_some(), "{offset} is staged twice");
        }
        assert_eq!(left, PriorityHeaders::new());
    }

    #[test]
    fn look_ahead_finds_the_urgent_records_while_the_rest_have_no_room(
        log in logs(),
        cursor_rules in any_cursor_rules(),
    ) {
        let cursor_rules = CursorRules { single_cursor: false, ..cursor_rules };
        let (mut cursors, rules) = (fresh(&cursor_rules), &cursor_rules.rules);
        let staged = (0..END).flat_map(|_| read(&mut cursors, &log, ReadStep(0, 1, 1)));
        let found: Vec<_> = staged.map(|(offset, ..)| offset).collect();
        let urgent = log.iter().filter(|(_, name)| rules.level(name) == Priority(0));
        assert_eq!(found, urgent.map(|(offset, _)| *offset).collect::<Vec<_>>());
        let rest = (log.len() - found.len()) as u64;
        assert_eq!(cursors.unread(END), rest.max(u64::from(rules.levels.len() > 1)));
    }
}
