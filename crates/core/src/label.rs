//! Finds a record's priority and hashes its key. The ingestor does both for every record.

use crate::{Priority, PriorityRules};

/// The priority that the rules gave to a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub priority: Priority,
    /// The record asked for a priority that does not exist.
    pub unknown: bool,
}

impl PriorityRules {
    /// Labels a record, given the text of its priority header and its topic's priority. The field is
    /// read only if the header names no level.
    #[inline]
    pub fn label<T: AsRef<str>>(
        &self,
        header: Option<&str>,
        field: impl FnOnce() -> Option<T>,
        topic: Priority,
    ) -> Label {
        let known = |priority| Label { priority, unknown: false };
        if let Some(priority) = header.and_then(|name| self.named(name)) {
            return known(priority);
        }
        let field = field();
        match field.as_ref().and_then(|name| self.named(name.as_ref())) {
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

    fn named(&self, name: &str) -> Option<Priority> {
        let name = name.trim();
        self.position(|level| level.eq_ignore_ascii_case(name)).or_else(|| {
            let name = name.to_lowercase();
            self.position(|level| *level == name).or_else(|| self.values.get(&name).copied())
        })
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
    fn check(header: Option<&str>, field: Option<&str>, level: &str, unknown: bool) {
        let rules = PriorityRules {
            levels: ["high", "normal", "low"].map(String::from).into(),
            default: Priority(1),
            header: Some("priority".into()),
            field: Some("/tier".into()),
            values: [("gold".into(), Priority(0)), ("9".into(), Priority(2))].into(),
            topics: Default::default(),
        };
        let label = rules.label(header, || field, rules.default);
        assert_eq!((rules.name(label.priority), label.unknown), (level, unknown));
    }

    #[test]
    fn the_first_match_wins() {
        check(Some(" LOW "), Some("gold"), "low", false);
        check(None, Some(" Gold"), "high", false);
        check(Some("nonsense"), Some("gold"), "high", false);
        check(None, Some("9"), "low", false);
    }

    #[test]
    fn anything_else_gets_the_default() {
        check(Some("nonsense"), None, "normal", true);
        check(None, Some("tin"), "normal", true);
        check(None, None, "normal", false);
    }

    #[test]
    fn an_empty_key_is_a_key() {
        assert_eq!(key_hash(None), 0);
        assert_ne!(key_hash(Some(b"")), 0);
    }
}
