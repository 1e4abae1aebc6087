//! The stored layouts of cursors, which say how far a partition is staged, and of drain boundaries.

use std::collections::BTreeMap;

use offramp_core::{
    CursorRules, Cursors, DrainBoundary, Offset, Offsets, Priority, PriorityRules, ReadEnd,
    RuleSpan, Token, TopicId,
};

use crate::layout::struct_layout;
use crate::stored::stored_as_postcard;

stored_as_postcard!(Cursors, "cursor", version 2, from 1 crate::format_1::cursors, if Cursors::is_sound);
stored_as_postcard!(DrainBoundary, "boundary", version 1);

struct_layout!(Cursors as CursorsV2 {
    generation: u32,
    epoch: Token,
    topic_id: TopicId,
    spans: Vec<RuleSpan>,
    passed_over: u64,
    committed_ahead: Offset,
    version: u64,
    read_end: Option<ReadEnd>,
} without restored);

struct_layout!(RuleSpan as RuleSpanV2 {
    cursor_rules: CursorRules,
    hash: u64,
    end: Offset,
    cursors: Vec<Offsets>,
});

struct_layout!(CursorRules as CursorRulesV1 { rules: PriorityRules, single_cursor: bool });

struct_layout!(PriorityRules as PriorityRulesV1 {
    levels: Vec<String>,
    default: Priority,
    header: Option<String>,
    field: Option<String>,
    values: BTreeMap<String, Priority>,
    topics: BTreeMap<String, Priority>,
});
