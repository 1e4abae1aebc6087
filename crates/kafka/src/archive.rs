//! The topics that Offramp writes, for dead letters and redrives: creating them, and whether one
//! that exists would keep what it is given.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Queue, format_duration};
use offramp_core::TopicId;
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;

use crate::admin::{Admin, Owned, c_string, slice, text};
use crate::producer::LETTER_LIMIT_BYTES;
use crate::{Cluster, Error};

/// Kafka's default. With less, a letter from before a holiday is gone when someone comes to look.
const SHORTEST_RETENTION: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// A topic that may be written to.
#[derive(Clone, Debug, Default)]
pub struct Archive {
    /// `None` if it has only just been created.
    pub id: Option<TopicId>,
    /// An [`Error::ShortRetention`], if it deletes records early. That does not stop the writing.
    pub short_retention: Option<Error>,
    /// Kafka's user may not read its settings, so nothing is known of them.
    pub is_unreadable: bool,
}

impl Cluster {
    /// An error if the topic is missing, or would erase records by compaction.
    pub async fn archive(&self, name: &str) -> Result<Archive, Error> {
        let (id, topic) =
            (self.topic(name).await?.partitions.into_values().next(), name.to_owned());
        let settings = match self.ask(move |admin| admin.topic_settings(&topic)).await {
            Err(Error::Denied { .. }) => {
                return Ok(Archive { id, short_retention: None, is_unreadable: true });
            }
            settings => settings?,
        };
        if settings.get("cleanup.policy").is_some_and(|policy| policy.contains("compact")) {
            return Err(Error::Compacts { topic: name.to_owned() });
        }
        // -1 is no limit.
        let limit = |setting: &str| settings.get(setting)?.parse::<u64>().ok();
        let age = limit("retention.ms").map(Duration::from_millis);
        let short_retention = (age.filter(|age| *age < SHORTEST_RETENTION))
            .map(|age| format!("retention.ms of {}", format_duration(age)))
            .or(limit("retention.bytes").map(|bytes| format!("retention.bytes of {bytes}")))
            .map(|setting| Error::ShortRetention { topic: name.to_owned(), setting });
        Ok(Archive { id, short_retention, is_unreadable: false })
    }

    /// The same, but it creates a topic that is missing: one that keeps its records for good, takes
    /// any that Offramp can write, and has as many replicas as the queue's own topics.
    pub async fn ensure_archive(&self, name: &str, queue: &Arc<Queue>) -> Result<Archive, Error> {
        match self.archive(name).await {
            Err(Error::UnknownTopic { .. }) => {
                self.create_archive(name, queue, false).await.map(|()| Archive::default())
            }
            other => other,
        }
    }

    /// Has the broker judge that creation, without creating anything.
    pub async fn could_create(&self, name: &str, queue: &Arc<Queue>) -> Result<(), Error> {
        self.create_archive(name, queue, true).await
    }

    async fn create_archive(
        &self,
        name: &str,
        queue: &Arc<Queue>,
        only_validate: bool,
    ) -> Result<(), Error> {
        let (topic, replicas) = (name.to_owned(), self.sources(queue).await?.replicas);
        self.ask(move |admin| admin.create(&topic, replicas, only_validate)).await
    }
}

impl Admin {
    /// Empty if the broker has no such request.
    fn topic_settings(&self, topic: &str) -> Result<BTreeMap<String, String>, Error> {
        let (what, mut settings) =
            (format!("reading the settings of topic {topic}"), BTreeMap::new());
        // SAFETY: the request copies the resource, and the results live as long as the event.
        unsafe {
            let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
            let resource = sys::rd_kafka_ConfigResource_new(kind, c_string(topic).as_ptr());
            let mut resource = Owned::new(resource, sys::rd_kafka_ConfigResource_destroy);
            let event = self.request(&what, |client, options, queue| {
                sys::rd_kafka_DescribeConfigs(client, &raw mut resource.0, 1, options, queue);
            });
            let event = match event {
                Err(Error::Unsupported { .. }) => return Ok(settings),
                event => event?,
            };
            let mut count = 0;
            let result = sys::rd_kafka_event_DescribeConfigs_result(event.0);
            let first = sys::rd_kafka_DescribeConfigs_result_resources(result, &raw mut count);
            for &resource in slice(first, count) {
                match sys::rd_kafka_ConfigResource_error(resource).into() {
                    RDKafkaErrorCode::NoError => {}
                    code => return Err(self.error(&what, code, "")),
                }
                let first = sys::rd_kafka_ConfigResource_configs(resource, &raw mut count);
                for &entry in slice(first, count) {
                    let name = text(sys::rd_kafka_ConfigEntry_name(entry));
                    settings.insert(name, text(sys::rd_kafka_ConfigEntry_value(entry)));
                }
            }
        }
        Ok(settings)
    }

    fn create(&self, topic: &str, replicas: usize, only_validate: bool) -> Result<(), Error> {
        let what = format!("creating topic {topic}");
        let limit = LETTER_LIMIT_BYTES.to_string();
        let settings = [
            ("retention.ms", "-1"),
            ("retention.bytes", "-1"),
            ("cleanup.policy", "delete"),
            ("max.message.bytes", &limit),
        ];
        // -1 leaves a number to the broker.
        let replicas = if replicas == 0 { -1 } else { replicas as i32 };
        // SAFETY: the request copies the new topic, and the results live as long as the event.
        unsafe {
            let new =
                sys::rd_kafka_NewTopic_new(c_string(topic).as_ptr(), -1, replicas, null_mut(), 0);
            let mut new = Owned::new(new, sys::rd_kafka_NewTopic_destroy);
            for (name, value) in settings {
                let (name, value) = (c_string(name), c_string(value));
                sys::rd_kafka_NewTopic_set_config(new.0, name.as_ptr(), value.as_ptr());
            }
            let event = self.request(&what, |client, options, queue| {
                let validate = only_validate.into();
                sys::rd_kafka_AdminOptions_set_validate_only(options, validate, null_mut(), 0);
                sys::rd_kafka_CreateTopics(client, &raw mut new.0, 1, options, queue);
            })?;
            let mut count = 0;
            let result = sys::rd_kafka_event_CreateTopics_result(event.0);
            let first = sys::rd_kafka_CreateTopics_result_topics(result, &raw mut count);
            slice(first, count).iter().try_for_each(|&result| {
                let reason = text(sys::rd_kafka_topic_result_error_string(result));
                match sys::rd_kafka_topic_result_error(result).into() {
                    RDKafkaErrorCode::NoError | RDKafkaErrorCode::TopicAlreadyExists => Ok(()),
                    code => Err(self.error(&what, code, &reason)),
                }
            })
        }
    }
}
