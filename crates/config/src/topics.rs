//! Which topics and partitions a queue reads.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use regex::Regex;

use crate::Error;
use crate::names::{check_topic_name, loose, suggest};
use crate::node::Node;

/// A queue's `topics` and `partitions`. Its redrive topic is not among them.
#[derive(Clone, Debug, Default)]
pub struct Topics {
    names: Vec<String>,
    patterns: Vec<Regex>,
    /// Every queue's dead-letter and redrive topic.
    reserved: Arc<BTreeSet<String>>,
    partitions: Option<BTreeSet<i32>>,
    partitions_by_topic: BTreeMap<String, BTreeSet<i32>>,
}

impl Topics {
    /// The topics that are named outright.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
    }

    /// Patterns never match a dead-letter or redrive topic, nor Kafka's own `__*`.
    pub fn matches(&self, topic: &str) -> bool {
        self.names.iter().any(|name| name == topic)
            || (!topic.starts_with("__")
                && !self.reserved.contains(topic)
                && self.patterns.iter().any(|pattern| pattern.is_match(topic)))
    }

    pub fn includes(&self, topic: &str, partition: i32) -> bool {
        self.matches(topic) && self.partitions(topic).is_none_or(|only| only.contains(&partition))
    }

    /// The partitions that `topic` is narrowed to; `None` means all.
    pub fn partitions(&self, topic: &str) -> Option<&BTreeSet<i32>> {
        self.partitions_by_topic.get(topic).or(self.partitions.as_ref())
    }

    /// The same text for the same topics and partitions, in whatever order they are listed.
    pub fn canonical(&self) -> String {
        let narrowed = |topic: &str| match self.partitions(topic) {
            Some(numbers) => format!("{topic} {numbers:?}"),
            None => topic.to_owned(),
        };
        let listed = self.names.iter().chain(self.partitions_by_topic.keys()).map(String::as_str);
        let all: BTreeSet<_> =
            listed.chain(self.patterns.iter().map(Regex::as_str)).map(narrowed).collect();
        Vec::from_iter(all).join(", ")
    }

    pub(crate) fn read(list: &Node, partitions: &Node) -> Result<Self, Error> {
        let mut topics = Self::default();
        for item in list.list()? {
            let text = item.text()?;
            if text.starts_with('^') {
                topics.patterns.push(item.parse(pattern)?);
                continue;
            }
            // A variable may have held several.
            for name in text.split(',').map(str::trim) {
                let hint =
                    if name.contains('*') { ", or ^ to start a pattern: '^a.*'" } else { "" };
                check_topic_name(name).map_err(|problem| item.error(problem + hint))?;
                if !topics.names.iter().any(|known| known == name) {
                    topics.names.push(name.to_owned());
                }
            }
        }
        if topics.names.is_empty() && topics.patterns.is_empty() {
            return Err(list.error("is empty; name at least one topic"));
        }
        if partitions.is_table() {
            for (key, node) in partitions.entries()? {
                topics.partitions_by_topic.insert(topics.find(&key, &node)?, numbers(&node)?);
            }
        } else {
            topics.partitions = partitions.optional(numbers)?;
        }
        Ok(topics)
    }

    /// The topic that a key of a table by topic means; a variable's name cannot spell them all.
    pub(crate) fn find(&self, key: &str, node: &Node) -> Result<String, Error> {
        if self.matches(key) {
            return Ok(key.to_owned());
        }
        let names: Vec<&str> = self.names.iter().map(String::as_str).collect();
        match names.iter().filter(|name| loose(name) == loose(key)).collect::<Vec<_>>()[..] {
            [name] => Ok((*name).to_owned()),
            _ if names.is_empty() => Err(node.error(format!("this queue reads only {self}"))),
            _ => Err(node.error(format!("not a topic of this queue; {}", suggest(key, &names)))),
        }
    }

    pub(crate) fn reserve(&mut self, topics: Arc<BTreeSet<String>>) {
        self.reserved = topics;
    }
}

impl fmt::Display for Topics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.names.iter().map(String::as_str);
        f.pad(&names.chain(self.patterns.iter().map(Regex::as_str)).collect::<Vec<_>>().join(", "))
    }
}

fn pattern(text: &str) -> Result<Regex, String> {
    Regex::new(text).map_err(|error| {
        let report = error.to_string();
        let reason = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("{text:?} is not a regular expression: {reason}")
    })
}

fn numbers(node: &Node) -> Result<BTreeSet<i32>, Error> {
    let numbers: BTreeSet<i32> =
        node.list()?.iter().map(Node::integer).collect::<Result<_, _>>()?;
    if numbers.is_empty() {
        return Err(node.error("is empty; to read every partition leave it out"));
    }
    Ok(numbers)
}
