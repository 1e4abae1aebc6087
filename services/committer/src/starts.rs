//! Where a partition starts if the group has no offset for it.
//!
//! The `start` setting is for the partitions that a new queue finds. One that appears later is read
//! from its beginning.

use std::collections::{BTreeSet, HashMap};

use offramp_config::Queue;
use offramp_core::{Log, Partition, Start};
use offramp_kafka::Catalog;

use crate::sides::Sides;

#[derive(Default)]
pub(crate) struct Starts {
    /// As decided when each partition was first seen; `None` before the first round.
    decided: Option<HashMap<Partition, Start>>,
    /// Topics that were there from the start, but could not be looked at.
    hidden: BTreeSet<String>,
    /// `start` is "committed" and the group has no offset at all, so its name may be wrong.
    pub is_unknown_group: bool,
}

impl Starts {
    pub fn update(&mut self, queue: &Queue, catalog: &Catalog, sides: &Sides) {
        let marks = || sides.commits.values().filter_map(|commit| commit.mark.as_ref());
        let has_run = !sides.stored.is_empty() || marks().next().is_some();
        let needs_offsets = queue.start == Start::Committed;
        let still_awaits = needs_offsets && marks().any(|mark| mark.awaits_offsets);
        self.is_unknown_group = needs_offsets && sides.commits.is_empty() && !has_run;
        let is_beginning =
            self.is_unknown_group || self.decided.is_none() && (!has_run || still_awaits);
        if is_beginning {
            self.hidden = catalog.hidden().map(str::to_owned).collect();
        }
        let decided = self.decided.get_or_insert_default();
        // A topic that is deleted and made again has appeared later.
        decided.retain(|partition, _| {
            catalog.partitions.contains_key(partition)
                || catalog.hidden().any(|topic| topic == &*partition.topic)
        });
        for partition in catalog.partitions.keys() {
            let was_there = is_beginning || self.hidden.contains(&*partition.topic);
            let is_source = *partition.topic != queue.redrive_topic;
            let start = if was_there && is_source { queue.start } else { Start::Earliest };
            decided.entry(partition.clone()).or_insert(start);
        }
    }

    pub fn of(&self, partition: &Partition, log: Log) -> Start {
        match self.decided.as_ref().and_then(|decided| decided.get(partition)) {
            _ if self.is_unknown_group => Start::Committed,
            // Without records there is nothing that could run twice or be skipped.
            Some(Start::Committed) if log.end.is_none_or(|end| end == log.start) => Start::Earliest,
            start => start.copied().unwrap_or(Start::Earliest),
        }
    }

    /// Whether a partition that the queue began with may still be refused for want of an offset.
    pub fn awaits_offsets(&self, queue: &Queue, catalog: &Catalog, sides: &Sides) -> bool {
        let lacks_offset = |(partition, start): (&Partition, &Start)| {
            *start == Start::Committed && !sides.commits.contains_key(partition)
        };
        queue.start == Start::Committed
            && (self.decided.iter().flatten().any(lacks_offset)
                || catalog.hidden().any(|topic| self.hidden.contains(topic)))
    }
}
