//! Tracks which records of a partition have been copied into Redis (*staged*).
//!
//! Each priority has a *cursor*: the set of offsets at which records of that priority are still to
//! be staged. Separate cursors allow *look-ahead*. When the budget (*account*) of a low priority is
//! full, its cursor stays behind, and a reader goes on to find urgent records further on.
//!
//! An ingestor calls [`Cursors::begin`], then [`Cursors::admit`] for each record that it reads,
//! then [`Cursors::advance`]. Any reader that starts at or before a cursor may move it, so the
//! placement of readers affects only speed and never correctness.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::{
    Delivery, Label, Offset, Offsets, Order, ParkedMessage, Priority, PriorityRules, ReadEnd,
    RestoredOffsets, Token, TopicId, UnfinishedOffsets,
};

/// The rules that assign each record of a partition to a cursor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CursorRules {
    pub rules: PriorityRules,
    /// One cursor serves all priorities, so there is no look-ahead. Ordering and at-most-once need
    /// records staged in offset order, and priorities by topic never differ within a partition.
    pub single_cursor: bool,
}

impl CursorRules {
    pub fn new(rules: PriorityRules, order: Order, delivery: Delivery) -> Self {
        let by_topic_only = rules.header.is_none() && rules.field.is_none();
        let single_cursor =
            by_topic_only || order != Order::None || delivery == Delivery::AtMostOnce;
        Self { rules, single_cursor }
    }

    /// Identifies the rules where there is no room to store them. Kafka's commits hold this number,
    /// so the text that is hashed is spelled out here and must never change.
    pub fn hash(&self) -> u64 {
        let PriorityRules { levels, default, header, field, values, topics } = &self.rules;
        // The names stay sorted whether or not serde_json is built with `preserve_order`.
        let numbers = |map: &BTreeMap<String, Priority>| {
            Value::from_iter(map.iter().map(|(name, priority)| (name.as_str(), priority.0)))
        };
        // `united` is the name under which `single_cursor` is hashed.
        let text = format!(
            r#"{{"rules":{{"levels":{},"default":{},"header":{},"field":{},"values":{},"topics":{}}},"united":{}}}"#,
            json!(levels),
            default.0,
            json!(header),
            json!(field),
            numbers(values),
            numbers(topics),
            self.single_cursor,
        );
        xxhash_rust::xxh3::xxh3_64(text.as_bytes())
    }

    fn cursor_count(&self) -> usize {
        if self.single_cursor { 1 } else { self.rules.levels.len() }
    }

    /// The priority level whose share of `max_staged` is charged for what this cursor stages.
    pub fn account(&self, cursor: usize, topic: &str) -> &str {
        let priority =
            if self.single_cursor { self.rules.of_topic(topic) } else { Priority(cursor as u8) };
        self.rules.name(priority)
    }
}

/// A range of offsets with its own rules and cursors. It starts where the previous span ends.
///
/// A change of the priority settings starts a new span, because the existing cursors make sense
/// only under the rules that moved them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleSpan {
    pub cursor_rules: CursorRules,
    pub hash: u64,
    pub end: Offset,
    pub cursors: Vec<Offsets>,
}

/// All cursors of one partition. The last rule span has no end, and an older one is dropped once
/// all its records are staged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursors {
    pub generation: u32,
    /// A random token that changes whenever the committer opens the partition, that is, resets its
    /// state in Redis. Batches from any other epoch are discarded.
    pub epoch: Token,
    pub topic_id: TopicId,
    pub spans: Vec<RuleSpan>,
    /// How many records look-ahead has skipped that are still to be staged.
    pub passed_over: u64,
    /// The values of [`UnfinishedOffsets::committed_ahead`] and [`UnfinishedOffsets::version`] when
    /// the partition was opened.
    pub committed_ahead: Offset,
    pub version: u64,
    pub read_end: Option<ReadEnd>,
    /// Only records at these offsets are staged. Redis stores them apart from the cursors, and only
    /// for as long as they leave anything out.
    pub restored: Option<Arc<RestoredOffsets>>,
}

/// One read of consecutive records, from [`Cursors::begin`] to [`Cursors::advance`].
#[derive(Debug)]
pub struct ReadPass {
    /// For each rule span: a bit for each cursor that this pass moves, and the topic's priority
    /// under that span's rules.
    spans: Vec<(u8, Priority)>,
    furthest: Offset,
}

/// A record that a [`ReadPass`] has accepted for staging.
#[derive(Clone, Copy, Debug)]
pub struct Admitted<'a> {
    pub label: Label,
    /// The rules that apply at the record's offset. `hash` is their hash.
    pub cursor_rules: &'a CursorRules,
    pub hash: u64,
    /// The end of the cursor's range that contains the record. If two records differ in this, the
    /// messages between their ranges were finished before the partition was opened.
    pub range_end: Offset,
}

impl Cursors {
    /// The cursors of a newly opened partition, which stage everything that is `unfinished`. If the
    /// rules have changed since those offsets were recorded, every cursor gets all of them.
    pub fn open(unfinished: &UnfinishedOffsets, cursor_rules: &CursorRules, epoch: Token) -> Self {
        let (hash, restored) = (cursor_rules.hash(), Arc::new(RestoredOffsets::new(unfinished)));
        let roughly = |cursor| {
            let (last, earlier) =
                restored.of_cursor(hash, cursor).ranges().split_last().expect("it has no end");
            let joined = earlier.first().zip(earlier.last()).map(|(low, high)| low.start..high.end);
            joined.into_iter().chain([last.clone()]).collect()
        };
        let cursors = (0..cursor_rules.cursor_count()).map(roughly).collect();
        let mut opened = Self {
            generation: unfinished.generation,
            epoch,
            topic_id: unfinished.topic_id,
            spans: vec![RuleSpan {
                cursor_rules: cursor_rules.clone(),
                hash,
                end: Offset::MAX,
                cursors,
            }],
            passed_over: 0,
            committed_ahead: unfinished.committed_ahead,
            version: unfinished.version,
            read_end: unfinished.read_end,
            restored: Some(restored),
        };
        opened.passed_over = unfinished.all().count_below(opened.furthest());
        opened
    }

    /// Applies new rules from the furthest cursor on. The old rules still apply below that offset,
    /// so that no record is skipped or staged twice.
    pub fn relabel(&mut self, cursor_rules: &CursorRules) {
        if self.current().cursor_rules == *cursor_rules {
            return;
        }
        let boundary = self.furthest();
        for span in &mut self.spans {
            span.end = span.end.min(boundary);
            span.cursors.iter_mut().for_each(|cursor| cursor.remove_from(boundary));
        }
        let cursors = vec![Offsets::from_start(boundary); cursor_rules.cursor_count()];
        let hash = cursor_rules.hash();
        self.spans.push(RuleSpan {
            cursor_rules: cursor_rules.clone(),
            hash,
            end: Offset::MAX,
            cursors,
        });
        self.drop_finished_spans();
    }

    /// The offset at which each account needs a reader of its own, if it needs one. An account
    /// needs none if a more urgent account for which `leads` is true is at the same offset.
    pub fn readers(
        &self,
        topic: &str,
        leads: impl Fn(Priority) -> bool,
    ) -> [Option<Offset>; Priority::LIMIT] {
        let next = self.next_by_account(topic);
        std::array::from_fn(|account| {
            let shared =
                |other: usize| next[other] == next[account] && leads(Priority(other as u8));
            next[account].filter(|_| !(0..account).any(shared))
        })
    }

    /// The next offset to be staged for each account.
    pub fn next_by_account(&self, topic: &str) -> [Option<Offset>; Priority::LIMIT] {
        let mut next = [None; Priority::LIMIT];
        for (_, _, account, first) in self.movable_cursors(topic) {
            let lowest: &mut Option<Offset> = &mut next[account.index()];
            *lowest = Some(lowest.map_or(first, |lowest| lowest.min(first)));
        }
        next
    }

    /// Starts a pass at `position`. It moves the cursors that are not behind that offset and whose
    /// account has room.
    pub fn begin(
        &self,
        topic: &str,
        position: Offset,
        room: impl Fn(Priority) -> bool,
    ) -> ReadPass {
        let mut spans: Vec<_> =
            self.spans.iter().map(|span| (0, span.cursor_rules.rules.of_topic(topic))).collect();
        for (span, cursor, account, first) in self.movable_cursors(topic) {
            if first >= position && room(account) {
                spans[span].0 |= 1 << cursor;
            }
        }
        ReadPass { spans, furthest: self.furthest() }
    }

    /// Returns the record at `offset` if this pass should stage it. `label` finds the record's
    /// priority, given the rules that apply at that offset and the topic's priority.
    pub fn admit(
        &mut self,
        pass: &ReadPass,
        offset: Offset,
        label: impl FnOnce(&PriorityRules, Priority) -> Label,
    ) -> Option<Admitted<'_>> {
        let index = self.spans.iter().position(|span| offset < span.end)?;
        let (span, (moving, topic)) = (&self.spans[index], pass.spans[index]);
        let label = label(&span.cursor_rules.rules, topic);
        let cursor = if span.cursor_rules.single_cursor { 0 } else { label.priority.index() };
        let range = span.cursors[cursor].range_of(offset).filter(|_| moving & (1 << cursor) != 0);
        let range_end = match &self.restored {
            Some(restored) => {
                let exact = restored.of_cursor(span.hash, cursor).range_of(offset);
                range.zip(exact).map(|(range, exact)| range.end.min(exact.end))
            }
            None => range.map(|range| range.end),
        };
        let staged = range_end.is_some();
        // A record is counted when a pass first skips it, and uncounted when a later one stages it.
        if staged && offset < pass.furthest {
            self.passed_over = self.passed_over.saturating_sub(1);
        } else if !staged && offset >= pass.furthest && moving != 0 {
            self.passed_over += 1;
        }
        Some(Admitted {
            label,
            cursor_rules: &span.cursor_rules,
            hash: span.hash,
            range_end: range_end?,
        })
    }

    /// Ends a pass that has offered every record below `position` to [`Self::admit`].
    pub fn advance(&mut self, pass: ReadPass, position: Offset) {
        for (span, (moving, _)) in self.spans.iter_mut().zip(pass.spans) {
            for (index, cursor) in span.cursors.iter_mut().enumerate() {
                if moving & (1 << index) != 0 {
                    let exact = self.restored.as_ref().map(|of| of.of_cursor(span.hash, index));
                    let next = exact.and_then(|exact| exact.next_from(position));
                    cursor.remove_below(next.unwrap_or(position));
                }
            }
        }
        self.drop_finished_spans();
    }

    /// The offsets below `log_start` that are still to be staged, and for which there is no copy.
    /// Kafka's retention has deleted their records.
    pub fn lost_below<'a>(
        &self,
        log_start: Offset,
        copies: impl Iterator<Item = &'a ParkedMessage> + Clone,
    ) -> Offsets {
        let mut lost = Vec::new();
        for RuleSpan { cursor_rules, hash, cursors, .. } in &self.spans {
            for (index, cursor) in cursors.iter().enumerate() {
                let exact = self.restored.as_ref().map_or(cursor, |of| of.of_cursor(*hash, index));
                let copied = copies.clone().filter(|copy| {
                    cursor_rules.single_cursor
                        || cursor_rules.rules.level(&copy.level).index() == index
                });
                let copied = copied.map(ParkedMessage::covered).collect();
                lost.push(cursor.intersection(exact).difference(&copied));
            }
        }
        let mut lost = Offsets::union(&lost);
        lost.remove_from(log_start);
        lost
    }

    /// Moves the cursors past everything below `offset`.
    pub fn skip_to(&mut self, offset: Offset) {
        for span in &mut self.spans {
            span.cursors.iter_mut().for_each(|cursor| cursor.remove_below(offset));
        }
        self.drop_finished_spans();
    }

    /// The offsets that are not staged yet. [`UnfinishedOffsets`] can describe only one set of
    /// rules, so what is left of older rule spans is added to every current cursor. The offsets
    /// that `restored` leaves out are included.
    pub fn unstaged(&self) -> UnfinishedOffsets {
        let (current, older) = self.spans.split_last().expect("there is always a rule span");
        let with_older = |cursor| {
            Offsets::union(
                older.iter().flat_map(|span| &span.cursors).chain(std::iter::once(cursor)),
            )
        };
        UnfinishedOffsets {
            generation: self.generation,
            topic_id: self.topic_id,
            rules_hash: current.hash,
            committed_ahead: self.committed_ahead,
            version: self.version,
            read_end: self.read_end,
            by_cursor: current.cursors.iter().map(with_older).collect(),
        }
    }

    /// The lowest offset that is still to be staged.
    pub fn slowest(&self) -> Offset {
        self.all_cursors().filter_map(Offsets::first).min().unwrap_or(0)
    }

    /// The offset from which no record has been staged.
    pub fn furthest(&self) -> Offset {
        self.current().cursors.iter().filter_map(Offsets::last_start).max().unwrap_or(0)
    }

    /// Estimates the unstaged records of a log that ends at `end`. It is zero only if none is left.
    pub fn unread(&self, end: Offset) -> u64 {
        let furthest = self.furthest();
        let behind = self.passed_over.max(u64::from(self.slowest() < furthest));
        behind + u64::try_from(end - furthest).unwrap_or(0)
    }

    /// Checks the invariants that the other methods rely on, for cursors that were read from Redis.
    pub fn is_sound(&self) -> bool {
        let is_sound = |span: &RuleSpan| {
            let rules = &span.cursor_rules.rules;
            let mut used =
                rules.values.values().chain(rules.topics.values()).chain([&rules.default]);
            rules.levels.len() <= Priority::LIMIT
                && used.all(|priority| priority.index() < rules.levels.len())
                && span.cursors.len() == span.cursor_rules.cursor_count()
                && span.cursors.iter().any(|cursor| cursor.first().is_some_and(|first| first >= 0))
        };
        !self.spans.is_empty() && self.spans.iter().all(is_sound)
    }

    fn current(&self) -> &RuleSpan {
        self.spans.last().expect("there is always a rule span")
    }

    fn all_cursors(&self) -> impl Iterator<Item = &Offsets> {
        self.spans.iter().flat_map(|span| &span.cursors)
    }

    /// The span index, cursor index, account and first offset of each cursor that may move.
    ///
    /// A single cursor waits until all older spans are staged. Otherwise a key's later messages
    /// could be staged before its earlier ones.
    fn movable_cursors(
        &self,
        topic: &str,
    ) -> impl Iterator<Item = (usize, usize, Priority, Offset)> {
        let rules = &self.current().cursor_rules.rules;
        let spans = self.spans.iter().enumerate();
        spans.filter(|(index, span)| *index == 0 || !span.cursor_rules.single_cursor).flat_map(
            move |(index, span)| {
                span.cursors.iter().enumerate().filter_map(move |(cursor, left)| {
                    let account = rules.level(span.cursor_rules.account(cursor, topic));
                    Some((index, cursor, account, left.first()?))
                })
            },
        )
    }

    fn drop_finished_spans(&mut self) {
        self.spans.retain(|span| span.cursors.iter().any(|cursor| cursor.first().is_some()));
        self.passed_over = self.passed_over.min(self.furthest().abs_diff(self.slowest()));
    }
}
