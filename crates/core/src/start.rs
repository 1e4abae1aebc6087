//! Where a partition starts if its group has no offset for it.
//!
//! The `start` setting is for the partitions that a new queue finds. A partition that appears later
//! is read from its beginning, or its first records would be skipped.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Commit, Partition, PartitionLog};

/// The `start` setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
    /// The partition does not start, but waits for an operator to give it an offset.
    Committed,
}

/// What the committer has read about the consumer group in one round.
#[derive(Clone, Copy, Debug)]
pub struct GroupFacts<'a> {
    pub partitions: &'a BTreeSet<Partition>,
    /// The queue's topics whose partitions Kafka would not list.
    pub hidden_topics: &'a BTreeSet<String>,
    pub commits: &'a BTreeMap<Partition, Commit>,
    /// Whether Redis knows any partition of the queue.
    pub has_stored_state: bool,
}

/// Remembers which partitions the queue began with.
#[derive(Debug)]
pub struct StartPolicy {
    setting: Start,
    /// Every record of this topic is one that an operator has asked for, so none may be skipped.
    redrive_topic: String,
    /// As decided when each partition was first seen; `None` before the first round.
    decided: Option<BTreeMap<Partition, Start>>,
    /// Topics that the queue began with, but whose partitions were not known then.
    hidden_at_start: BTreeSet<String>,
    is_unknown_group: bool,
    awaits_offsets: bool,
}

impl StartPolicy {
    pub fn new(setting: Start, redrive_topic: &str) -> Self {
        Self {
            setting,
            redrive_topic: redrive_topic.to_owned(),
            decided: None,
            hidden_at_start: BTreeSet::new(),
            is_unknown_group: false,
            awaits_offsets: false,
        }
    }

    pub fn update(&mut self, facts: GroupFacts<'_>) {
        let GroupFacts { partitions, hidden_topics, commits, has_stored_state } = facts;
        let ours = || commits.values().filter_map(|commit| commit.metadata.as_ref());
        let has_run = has_stored_state || ours().next().is_some();
        let needs_offsets = self.setting == Start::Committed;
        let awaited_before = needs_offsets && ours().any(|metadata| metadata.awaits_offsets);
        self.is_unknown_group = needs_offsets && commits.is_empty() && !has_run;
        let is_beginning =
            self.is_unknown_group || self.decided.is_none() && (!has_run || awaited_before);
        if is_beginning {
            self.hidden_at_start.clone_from(hidden_topics);
        }

        let decided = self.decided.get_or_insert_default();
        // A topic that is deleted and created again counts as having appeared later.
        decided.retain(|of, _| partitions.contains(of) || hidden_topics.contains(&*of.topic));
        for partition in partitions {
            let was_there = is_beginning || self.hidden_at_start.contains(&*partition.topic);
            let follows_setting = was_there && *partition.topic != self.redrive_topic;
            let start = if follows_setting { self.setting } else { Start::Earliest };
            decided.entry(partition.clone()).or_insert(start);
        }
        let lacks_offset = |(partition, start): (&Partition, &Start)| {
            *start == Start::Committed && !commits.contains_key(partition)
        };
        self.awaits_offsets = needs_offsets
            && (decided.iter().any(lacks_offset)
                || !hidden_topics.is_disjoint(&self.hidden_at_start));
    }

    pub fn start_of(&self, partition: &Partition, log: PartitionLog) -> Start {
        match self.decided.as_ref().and_then(|decided| decided.get(partition)) {
            _ if self.is_unknown_group => Start::Committed,
            // An empty partition needs no operator, since no record could run twice or be skipped.
            Some(Start::Committed) if log.end.is_none_or(|end| end == log.start) => Start::Earliest,
            start => start.copied().unwrap_or(Start::Earliest),
        }
    }

    /// `start` is "committed" and the group has no offset at all, so its name may be wrong.
    pub fn is_unknown_group(&self) -> bool {
        self.is_unknown_group
    }

    /// Whether a partition that the queue began with may still be waiting for an offset. Commits
    /// record this, so that the partition is not mistaken for a new one after a restart.
    pub fn awaits_offsets(&self) -> bool {
        self.awaits_offsets
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CommitMetadata, TopicId, UnfinishedOffsets};

    const LOG: PartitionLog = PartitionLog { topic_id: TopicId([1; 16]), start: 0, end: Some(9) };

    /// One round over the first `count` partitions, of which only number 0 may have a commit.
    fn round(policy: &mut StartPolicy, count: i32, commit: Option<Commit>) -> Vec<Start> {
        let partitions = BTreeSet::from_iter((0..count).map(|number| Partition::new("t", number)));
        let commits = commit.map(|commit| (Partition::new("t", 0), commit)).into_iter().collect();
        let hidden_topics = &BTreeSet::new();
        policy.update(GroupFacts {
            partitions: &partitions,
            hidden_topics,
            commits: &commits,
            has_stored_state: false,
        });
        partitions.iter().map(|partition| policy.start_of(partition, LOG)).collect()
    }

    fn ours(awaits_offsets: bool) -> Option<Commit> {
        let metadata = CommitMetadata::new("q", UnfinishedOffsets::at(3, 0, LOG.topic_id));
        Some(Commit { offset: 3, metadata: Some(CommitMetadata { awaits_offsets, ..metadata }) })
    }

    #[test]
    fn a_partition_that_appears_later_starts_at_its_beginning() {
        let mut policy = StartPolicy::new(Start::Latest, "redrive");
        assert_eq!(round(&mut policy, 1, None), [Start::Latest]);
        assert_eq!(round(&mut policy, 2, None), [Start::Latest, Start::Earliest]);
        let mut restarted = StartPolicy::new(Start::Latest, "redrive");
        assert_eq!(round(&mut restarted, 2, ours(false))[1], Start::Earliest);
    }

    #[test]
    fn a_partition_without_an_offset_is_still_refused_after_a_restart() {
        let mut policy = StartPolicy::new(Start::Committed, "redrive");
        round(&mut policy, 2, None);
        assert!(policy.is_unknown_group());
        assert_eq!(
            round(&mut policy, 2, Some(Commit { offset: 3, metadata: None }))[1],
            Start::Committed
        );
        assert!(policy.awaits_offsets() && !policy.is_unknown_group());
        let mut restarted = StartPolicy::new(Start::Committed, "redrive");
        assert_eq!(round(&mut restarted, 2, ours(true))[1], Start::Committed);
    }
}
