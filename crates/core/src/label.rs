//! Finds a record's priority and hashes its key. The ingestor does both for every record.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::{Priority, PriorityRules};

/// The priority that the rules gave to a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub priority: Priority,
    /// The record asked for a priority that does not exist.
    pub unknown: bool,
}

impl PriorityRules {
    /// Labels a record, given the value of its priority header and its topic's priority.
    pub fn label(&self, header: Option<&[u8]>, value: Option<&[u8]>, topic: Priority) -> Label {
        let known = |priority| Label { priority, unknown: false };
        if let Some(priority) = header.and_then(|name| self.named(name)) {
            return known(priority);
        }
        let json = self.field.as_ref().and(value).and_then(|json| crate::text::decode(json).ok());
        let field = self.field.as_deref().zip(json.as_deref());
        let field = field.and_then(|(path, json)| self::field(json, path));
        match field.as_ref().and_then(|name| self.named(name.as_bytes())) {
            Some(priority) => known(priority),
            None => Label { priority: topic, unknown: header.is_some() || field.is_some() },
        }
    }

    /// The priority of a record of `topic` that asks for none.
    pub fn of_topic(&self, topic: &str) -> Priority {
        self.topics.get(topic).copied().unwrap_or(self.default)
    }

    /// The level called `name`, or the default if work was staged under a level that is gone.
    pub fn level(&self, name: &str) -> Priority {
        self.position(|level| level == name).unwrap_or(self.default)
    }

    /// Whether the records of one topic may have different priorities.
    pub fn differ_within_topic(&self) -> bool {
        self.levels.len() > 1 && (self.header.is_some() || self.field.is_some())
    }

    /// The current priority of each of these level names, under which work was stored.
    pub fn translate(&self, levels: &[String]) -> [Priority; Priority::LIMIT] {
        std::array::from_fn(|n| levels.get(n).map_or(self.default, |name| self.level(name)))
    }

    pub fn name(&self, priority: Priority) -> &str {
        &self.levels[priority.index()]
    }

    pub fn priorities(&self) -> impl Iterator<Item = Priority> + use<> {
        (0..self.levels.len() as u8).map(Priority)
    }

    fn position(&self, matches: impl Fn(&String) -> bool) -> Option<Priority> {
        self.levels.iter().position(matches).map(|index| Priority(index as u8))
    }

    fn named(&self, name: &[u8]) -> Option<Priority> {
        let name = str::from_utf8(name).ok()?.trim();
        self.position(|level| level.eq_ignore_ascii_case(name)).or_else(|| {
            let name = name.to_lowercase();
            self.position(|level| *level == name).or_else(|| self.values.get(&name).copied())
        })
    }
}

/// The scalar at a JSON pointer, as text. Values beside the path are skipped and not built, since
/// this runs for every record.
fn field<'a>(json: &'a str, pointer: &str) -> Option<Cow<'a, str>> {
    let mut text = json.trim();
    for step in pointer.split('/').skip(1) {
        let found = if text.starts_with('[') {
            *serde_json::from_str::<Vec<&RawValue>>(text).ok()?.get(step.parse::<usize>().ok()?)?
        } else {
            let step = step.replace("~1", "/").replace("~0", "~");
            *serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok()?.get(&step)?
        };
        text = found.get();
    }
    match text.as_bytes().first()? {
        b'"' => serde_json::from_str::<String>(text).ok().map(Cow::Owned),
        b'{' | b'[' | b'n' => None,
        _ => Some(Cow::Borrowed(text)),
    }
}

/// The hash that represents a key in a batch's index. Only a null key gives zero.
pub fn key_hash(key: Option<&[u8]>) -> u64 {
    key.map_or(0, |key| xxhash_rust::xxh3::xxh3_64(key).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(header: Option<&str>, value: &str, level: &str, unknown: bool) {
        let rules = PriorityRules {
            levels: ["high", "normal", "low"].map(String::from).into(),
            default: Priority(1),
            header: Some("priority".into()),
            field: Some("/a~1b/1/tier".into()),
            values: [("gold".into(), Priority(0)), ("9".into(), Priority(2))].into(),
            topics: BTreeMap::new(),
        };
        let label = rules.label(header.map(str::as_bytes), Some(value.as_bytes()), rules.default);
        assert_eq!((rules.name(label.priority), label.unknown), (level, unknown));
    }

    #[test]
    fn the_first_match_wins() {
        let gold = r#"{"a/b": [0, {"tier": " Gold"}]}"#;
        check(Some(" LOW "), gold, "low", false);
        check(None, gold, "high", false);
        check(None, &format!("\u{feff}{gold}\r\n"), "high", false);
        check(Some("nonsense"), gold, "high", false);
        check(None, r#"{"a/b": [0, {"tier": 9}]}"#, "low", false);
    }

    #[test]
    fn anything_else_gets_the_default() {
        check(Some("nonsense"), "", "normal", true);
        check(None, r#"{"a/b": [0, {"tier": "tin"}]}"#, "normal", true);
        check(None, r#"{"a/b": [0, {"tier": null}]}"#, "normal", false);
        check(None, "not json", "normal", false);
        check(None, &"[".repeat(100_000), "normal", false);
    }

    #[test]
    fn an_empty_key_is_a_key() {
        assert_eq!(key_hash(None), 0);
        assert_ne!(key_hash(Some(b"")), 0);
    }
}
