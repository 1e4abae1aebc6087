//! Opens the state that version 0.1.0 stored for a queue with priorities and no order.
//!
//! That version read each priority with a cursor of its own, and so knew for each priority which
//! offsets were unfinished. Today's one cursor goes over all of them, and uses this to leave out
//! the records that a more urgent priority's cursor had already passed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Offset, Offsets, Priority, PriorityRules};

/// A range of offsets in which each priority was read to a different point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookAheadSpan {
    pub start: Offset,
    pub end: Offset,
    /// The rules that say which of `by_priority` a record belongs to.
    pub rules: PriorityRules,
    /// For each level of the rules, the offsets at which its records are still to be read.
    pub by_priority: Vec<Offsets>,
}

/// The same as a commit's metadata had it, with only a hash of the rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookAheadCommit {
    pub rules_hash: u64,
    pub by_priority: Vec<Offsets>,
}

impl LookAheadSpan {
    pub(crate) fn has_read(
        &self,
        offset: Offset,
        priority: impl Fn(&PriorityRules) -> Priority,
    ) -> bool {
        (self.start..self.end).contains(&offset)
            && !self.by_priority[priority(&self.rules).index()].contains(offset)
    }

    pub(crate) fn is_sound(&self) -> bool {
        let PriorityRules { levels, default, values, topics, .. } = &self.rules;
        let mut used = values.values().chain(topics.values()).chain([default]);
        self.by_priority.len() == levels.len() && used.all(|of| of.index() < levels.len())
    }
}

impl LookAheadCommit {
    /// `None` if the commit was made under other rules, so that any record may be unfinished.
    pub(crate) fn span(&self, rules: &PriorityRules) -> Option<LookAheadSpan> {
        let end = self.by_priority.iter().filter_map(Offsets::last_start).max()?;
        let by_priority = self.by_priority.clone();
        let span = LookAheadSpan { start: 0, end, rules: rules.clone(), by_priority };
        (Self::hash(rules) == self.rules_hash && span.is_sound()).then_some(span)
    }

    /// Kafka's commits hold this number, so the text that is hashed must never change.
    pub fn hash(rules: &PriorityRules) -> u64 {
        let PriorityRules { levels, default, header, field, values, topics } = rules;
        // The names stay sorted whether or not serde_json is built with `preserve_order`.
        let numbers = |map: &BTreeMap<String, Priority>| {
            Value::from_iter(map.iter().map(|(name, priority)| (name.as_str(), priority.0)))
        };
        let text = format!(
            r#"{{"rules":{{"levels":{},"default":{},"header":{},"field":{},"values":{},"topics":{}}},"united":false}}"#,
            json!(levels),
            default.0,
            json!(header),
            json!(field),
            numbers(values),
            numbers(topics),
        );
        xxhash_rust::xxh3::xxh3_64(text.as_bytes())
    }
}
