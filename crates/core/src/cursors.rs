//! How far each priority of a partition is staged, and look-ahead.
//!
//! A cursor is the set of offsets at which its priority is still to be staged. Any reader that
//! reads on from at or before a cursor may move it, so which reader runs where is a matter of
//! speed and never of correctness.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    Delivery, Label, Offset, Offsets, Order, Priority, PriorityRules, Token, TopicId,
    UnfinishedOffsets,
};

/// How records are shared out among a partition's cursors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CursorRules {
    pub rules: PriorityRules,
    /// One cursor serves all priorities: there is no look-ahead.
    pub single_cursor: bool,
}

impl CursorRules {
    pub fn new(rules: PriorityRules, order: Order, delivery: Delivery) -> Self {
        let by_topic_only = rules.header.is_none() && rules.field.is_none();
        let single_cursor =
            by_topic_only || order != Order::None || delivery == Delivery::AtMostOnce;
        Self { rules, single_cursor }
    }

    /// Tells rules apart where there is no room for the rules themselves. Kafka's commits hold this
    /// number, so the text that it is made from is spelled out here and must never change.
    pub fn hash(&self) -> u64 {
        let PriorityRules { levels, default, header, field, values, topics } = &self.rules;
        // The names are sorted in both maps, whatever features serde_json is built with.
        let numbers = |map: &BTreeMap<String, Priority>| {
            Value::from_iter(map.iter().map(|(name, priority)| (name.as_str(), priority.0)))
        };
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

    /// The level whose share of `max_staged` pays for what a cursor stages.
    pub fn account(&self, cursor: usize, topic: &str) -> &str {
        let priority =
            if self.single_cursor { self.rules.of_topic(topic) } else { Priority(cursor as u8) };
        self.rules.name(priority)
    }
}

/// The offsets below `end` that no earlier era covers, and the rules that label them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleSpan {
    pub cursor_rules: CursorRules,
    pub hash: u64,
    pub end: Offset,
    pub cursors: Vec<Offsets>,
}

/// A partition's cursors. Only the last era is endless; older ones last until they are staged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursors {
    pub generation: u32,
    /// Names this opening of the partition. Batches of any other opening are void.
    pub epoch: Token,
    pub topic_id: TopicId,
    pub spans: Vec<RuleSpan>,
    /// How many records look-ahead has passed over that are still to be staged.
    pub passed_over: u64,
    /// [`UnfinishedOffsets::committed_ahead`] and [`UnfinishedOffsets::version`] when the partition was opened.
    pub committed_ahead: Offset,
    pub version: u64,
}

/// One stretch of reading, with the cursors that it may move.
#[derive(Debug)]
pub struct ReadPass {
    /// For each era, a bit for each cursor, and the topic's priority under that era's rules.
    spans: Vec<(u8, Priority)>,
    furthest: Offset,
}

/// A record that a pass stages.
#[derive(Clone, Copy, Debug)]
pub struct Admitted<'a> {
    pub label: Label,
    /// The labelling that holds at its offset, and that labelling's hash.
    pub cursor_rules: &'a CursorRules,
    pub hash: u64,
    /// Where its range of the cursor ends. Between two records that differ in this lie messages that
    /// were finished before the partition was opened.
    pub range_end: Offset,
}

impl Cursors {
    pub fn open(unfinished: &UnfinishedOffsets, cursor_rules: &CursorRules, epoch: Token) -> Self {
        let (hash, count) = (cursor_rules.hash(), cursor_rules.cursor_count());
        let all = Offsets::union(&unfinished.by_cursor);
        let cursors = if unfinished.rules_hash == hash && unfinished.by_cursor.len() == count {
            unfinished.by_cursor.clone()
        } else {
            vec![all.clone(); count]
        };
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
        };
        opened.passed_over = all.count_below(opened.furthest());
        opened
    }

    /// Applies other rules from the furthest cursor on. The old ones serve below it, so that no
    /// record is skipped or staged twice.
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

    /// Where each account's reader should be. Accounts at one offset share the reader of the most
    /// urgent of them for which `leads` holds.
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
        for (_, _, account, first) in self.movable(topic) {
            let lowest: &mut Option<Offset> = &mut next[account.index()];
            *lowest = Some(lowest.map_or(first, |lowest| lowest.min(first)));
        }
        next
    }

    /// Starts a stretch of reading at `position`, for the accounts that have room.
    pub fn begin(
        &self,
        topic: &str,
        position: Offset,
        room: impl Fn(Priority) -> bool,
    ) -> ReadPass {
        let mut spans: Vec<_> =
            self.spans.iter().map(|span| (0, span.cursor_rules.rules.of_topic(topic))).collect();
        for (span, cursor, account, first) in self.movable(topic) {
            if first >= position && room(account) {
                spans[span].0 |= 1 << cursor;
            }
        }
        ReadPass { spans, furthest: self.furthest() }
    }

    /// Decides whether the record at `offset` is staged by this pass, and under which labelling.
    /// `label` gets the rules that hold there and the topic's priority.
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
        let staged = range.is_some();
        if staged && offset < pass.furthest {
            self.passed_over = self.passed_over.saturating_sub(1);
        } else if !staged && offset >= pass.furthest && moving != 0 {
            self.passed_over += 1;
        }
        Some(Admitted {
            label,
            cursor_rules: &span.cursor_rules,
            hash: span.hash,
            range_end: range?.end,
        })
    }

    /// Ends a pass that has offered every record below `position` to [`Self::admit`].
    pub fn advance(&mut self, pass: ReadPass, position: Offset) {
        for (span, (moving, _)) in self.spans.iter_mut().zip(pass.spans) {
            for (index, cursor) in span.cursors.iter_mut().enumerate() {
                if moving & (1 << index) != 0 {
                    cursor.remove_below(position);
                }
            }
        }
        self.drop_finished_spans();
    }

    /// Gives up what retention took below `log_start`, and says how many offsets that was.
    pub fn skip_to(&mut self, log_start: Offset) -> u64 {
        let lost = Offsets::union(self.all()).count_below(log_start);
        for span in &mut self.spans {
            span.cursors.iter_mut().for_each(|cursor| cursor.remove_below(log_start));
        }
        self.drop_finished_spans();
        lost
    }

    /// What is not staged yet. Older eras count for every priority, since the form has room for
    /// one labelling only.
    pub fn unstaged(&self) -> UnfinishedOffsets {
        let (current, older) = self.spans.split_last().expect("there is always an era");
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
            by_cursor: current.cursors.iter().map(with_older).collect(),
        }
    }

    pub fn slowest(&self) -> Offset {
        self.all().filter_map(Offsets::first).min().unwrap_or(0)
    }

    pub fn furthest(&self) -> Offset {
        self.current().cursors.iter().filter_map(Offsets::last_start).max().unwrap_or(0)
    }

    /// How many records of a log that ends at `end` are not staged. Zero only if none is.
    pub fn unread(&self, end: Offset) -> u64 {
        let furthest = self.furthest();
        let behind = self.passed_over.max(u64::from(self.slowest() < furthest));
        behind + u64::try_from(end - furthest).unwrap_or(0)
    }

    /// Whether cursors that were read from Redis are as the methods above leave them.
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
        self.spans.last().expect("there is always an era")
    }

    fn all(&self) -> impl Iterator<Item = &Offsets> {
        self.spans.iter().flat_map(|span| &span.cursors)
    }

    /// Era, cursor, account and first offset of each cursor that may move. A united cursor waits
    /// for the older eras, or a key's later messages could be staged before its earlier ones.
    fn movable(&self, topic: &str) -> impl Iterator<Item = (usize, usize, Priority, Offset)> {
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
