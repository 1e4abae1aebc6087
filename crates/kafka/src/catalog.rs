//! Looks up which topics and partitions exist, and resolves a queue's topic names and patterns to
//! the partitions that it reads.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use offramp_config::{Queue, Topics};
use offramp_core::{Partition, TopicId};
use rdkafka::bindings as sys;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;

use crate::admin::{AdminClient, NativeBox, c_string, code_of, slice, text};
use crate::{Cluster, Error};

/// The partitions of some topics.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    pub partitions: BTreeMap<Partition, TopicId>,
    /// The topics that were named and cannot be used, and why.
    pub unusable: BTreeMap<String, Error>,
    /// The most replicas that any of the partitions has.
    pub replicas: usize,
}

impl Catalog {
    pub fn topics(&self) -> BTreeSet<String> {
        self.partitions.keys().map(|partition| partition.topic.to_string()).collect()
    }

    /// The topics that may exist but could not be described, for example for lack of an ACL.
    pub fn hidden(&self) -> impl Iterator<Item = &str> {
        let is_absent = |error: &Error| {
            matches!(error, Error::UnknownTopic { .. } | Error::UnknownPartition { .. })
        };
        self.unusable
            .iter()
            .filter(move |(_, error)| !is_absent(error))
            .map(|(topic, _)| topic.as_str())
    }

    pub fn list(&self) -> Vec<Partition> {
        self.partitions.keys().cloned().collect()
    }
}

impl Cluster {
    /// The partitions that a queue reads: those of its topics, and of its redrive topic.
    pub async fn sources(&self, queue: &Arc<Queue>) -> Result<Catalog, Error> {
        let queue = queue.clone();
        self.run_blocking(move |admin| {
            let (mut names, redrive) = (admin.resolve(&queue.topics)?, &queue.redrive_topic);
            names.insert(redrive.clone());
            let mut catalog = admin.describe(&names)?;
            // A missing redrive topic is no error, since the first redrive creates it. Without an
            // ACL for the topic, Kafka reports it as denied instead of missing.
            catalog.unusable.retain(|topic, error| {
                topic != redrive
                    || !matches!(error, Error::UnknownTopic { .. } | Error::Denied { .. })
            });
            let existing = catalog.topics();
            catalog.partitions.retain(|partition, _| {
                *partition.topic == **redrive
                    || queue.topics.includes(&partition.topic, partition.number)
            });
            for topic in existing.difference(&catalog.topics()) {
                let partition = (0..1 << 20).find(|&number| queue.topics.includes(topic, number));
                let error = partition
                    .map(|partition| Error::UnknownPartition { topic: topic.clone(), partition });
                catalog.unusable.extend(error.map(|error| (topic.clone(), error)));
            }
            Ok(catalog)
        })
        .await
    }

    /// The partitions of one topic; an error if it cannot be used.
    pub async fn topic(&self, name: &str) -> Result<Catalog, Error> {
        let mut catalog = self.topics([name.to_owned()].into()).await?;
        catalog.unusable.pop_first().map_or(Ok(catalog), |(_, error)| Err(error))
    }

    /// The partitions of these topics, whichever queue reads them.
    pub async fn topics(&self, names: BTreeSet<String>) -> Result<Catalog, Error> {
        self.run_blocking(move |admin| admin.describe(&names)).await
    }
}

impl AdminClient {
    fn resolve(&self, topics: &Topics) -> Result<BTreeSet<String>, Error> {
        let mut names: BTreeSet<_> = topics.names().iter().cloned().collect();
        if topics.has_patterns() {
            let all = self.client.fetch_metadata(None, Self::TIMEOUT).map_err(|error| {
                let code = error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown);
                self.error("listing the topics", code, "")
            })?;
            let all = all.topics().iter().map(|topic| topic.name());
            names.extend(all.filter(|name| topics.matches(name)).map(str::to_owned));
        }
        Ok(names)
    }

    fn describe(&self, names: &BTreeSet<String>) -> Result<Catalog, Error> {
        let mut catalog = Catalog::default();
        if names.is_empty() {
            return Ok(catalog);
        }
        let names: Vec<_> = names.iter().map(|name| c_string(name)).collect();
        let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: the request copies the names, and the descriptions live as long as the event.
        unsafe {
            let topics =
                sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let topics = NativeBox::new(topics, sys::rd_kafka_TopicCollection_destroy);
            let event = self.request("describing the topics", |client, options, queue| {
                sys::rd_kafka_DescribeTopics(client, topics.0, options, queue);
            })?;
            let mut count = 0;
            let result = sys::rd_kafka_event_DescribeTopics_result(event.0);
            let first = sys::rd_kafka_DescribeTopics_result_topics(result, &raw mut count);
            for &description in slice(first, count) {
                let topic = text(sys::rd_kafka_TopicDescription_name(description));
                let error = match code_of(sys::rd_kafka_TopicDescription_error(description)) {
                    RDKafkaErrorCode::NoError => None,
                    RDKafkaErrorCode::UnknownTopicOrPartition => {
                        Some(Error::UnknownTopic { topic: topic.clone() })
                    }
                    code => Some(self.error(&format!("describing topic {topic}"), code, "")),
                };
                if let Some(error) = error {
                    catalog.unusable.insert(topic, error);
                    continue;
                }
                let uuid = sys::rd_kafka_TopicDescription_topic_id(description);
                let high = sys::rd_kafka_Uuid_most_significant_bits(uuid) as u64;
                let low = sys::rd_kafka_Uuid_least_significant_bits(uuid) as u64;
                let id = TopicId((u128::from(high) << 64 | u128::from(low)).to_be_bytes());
                let infos = sys::rd_kafka_TopicDescription_partitions(description, &raw mut count);
                for &info in slice(infos, count) {
                    let mut replicas = 0;
                    sys::rd_kafka_TopicPartitionInfo_replicas(info, &raw mut replicas);
                    catalog.replicas = catalog.replicas.max(replicas);
                }
                let topic: Arc<str> = topic.into();
                catalog
                    .partitions
                    .extend((0..count).map(|n| (Partition::new(topic.clone(), n as i32), id)));
            }
        }
        Ok(catalog)
    }
}
