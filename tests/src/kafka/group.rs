use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::{REQUEST, Record};
use crate::wait;

/// A consumer group, seen from outside.
pub struct Group {
    name: String,
    config: ClientConfig,
    outsider: BaseConsumer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub offset: i64,
    pub metadata: String,
}

/// A plain consumer. It leaves its group when it is dropped.
pub struct Member(BaseConsumer);

impl Group {
    pub(super) fn new(mut config: ClientConfig, name: &str) -> Self {
        config.set("group.id", name).set("auto.offset.reset", "earliest");
        Self { name: name.to_owned(), outsider: config.create().unwrap(), config }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn commit_of(&self, topic: &str, partition: i32) -> Option<Commit> {
        let reply = wait::some(&format!("the offsets of {}", self.name), || {
            let mut list = TopicPartitionList::new();
            list.add_partition(topic, partition);
            let reply = self.outsider.committed_offsets(list, REQUEST).ok()?;
            reply.elements()[0].error().ok()?;
            Some(reply)
        });
        let element = &reply.elements()[0];
        let Offset::Offset(offset) = element.offset() else { return None };
        Some(Commit { offset, metadata: element.metadata().to_owned() })
    }

    pub fn committed(&self, topic: &str, partition: i32) -> Option<i64> {
        self.commit_of(topic, partition).map(|commit| commit.offset)
    }

    /// Commits as an offset reset does: from outside, with no metadata.
    pub fn commit(&self, topic: &str, partition: i32, offset: i64) {
        self.commit_with_metadata(topic, partition, &Commit { offset, metadata: String::new() });
    }

    pub fn commit_with_metadata(&self, topic: &str, partition: i32, commit: &Commit) {
        let mut list = TopicPartitionList::new();
        let mut element = list.add_partition(topic, partition);
        element.set_offset(Offset::Offset(commit.offset)).unwrap();
        element.set_metadata(&commit.metadata);
        self.outsider.commit(&list, CommitMode::Sync).unwrap();
    }

    /// The ids of its members, sorted, or `None` during a rebalance.
    pub fn members(&self) -> Option<Vec<String>> {
        let list = wait::some(&format!("the members of {}", self.name), || {
            self.outsider.fetch_group_list(Some(&self.name), REQUEST).ok()
        });
        let Some(group) = list.groups().first() else { return Some(Vec::new()) };
        match group.state() {
            "Empty" | "Dead" => Some(Vec::new()),
            "Stable" => {
                let mut ids: Vec<_> = group.members().iter().map(|m| m.id().to_owned()).collect();
                ids.sort();
                Some(ids)
            }
            _ => None,
        }
    }

    /// Waits until the group has settled with so many members, and returns their ids.
    #[track_caller]
    pub fn await_members(&self, count: usize) -> Vec<String> {
        wait::some(&format!("{count} members in {}", self.name), || {
            self.members().filter(|members| members.len() == count)
        })
    }

    /// Joins as a plain consumer, and waits until the group has it as its only member.
    pub fn join(&self, topic: &str) -> Member {
        let consumer: BaseConsumer = self.config.create().unwrap();
        consumer.subscribe(&[topic]).unwrap();
        self.await_members(1);
        Member(consumer)
    }
}

impl Member {
    /// Reads the next records, and commits them.
    #[track_caller]
    pub fn consume(&self, count: usize) -> Vec<Record> {
        let mut records = Vec::new();
        wait::until(&format!("a plain consumer to read {count} records"), || {
            while records.len() < count
                && let Some(message) = self.0.poll(Duration::ZERO)
            {
                records.push(Record::from_message(&message.unwrap()));
            }
            records.len() == count
        });
        self.0.commit_consumer_state(CommitMode::Sync).unwrap();
        records
    }
}
