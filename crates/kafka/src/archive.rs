//! Archive topics are those that Offramp itself writes: the dead-letter and redrive topics. This
//! module creates them, and checks that an existing one would keep the records written to it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Queue, format_duration};
use offramp_core::TopicId;
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;

use crate::admin::{AdminClient, NativeBox, c_string, slice, text};
use crate::producer::LETTER_LIMIT_BYTES;
use crate::{Cluster, Error};

/// Kafka's default retention. With less, a dead letter written before a holiday is gone by the time
/// someone looks at it.
const SHORTEST_RETENTION: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// What is known of an archive topic that is safe to write to.
#[derive(Clone, Debug, Default)]
pub struct Archive {
    /// `None` if the topic has only just been created.
    pub id: Option<TopicId>,
    /// An [`Error::ShortRetention`] if the topic deletes records early. This is only a warning.
    pub short_retention: Option<Error>,
    /// The Kafka user may not read the topic's settings, so they were not checked.
    pub is_unreadable: bool,
}

impl Cluster {
    /// Checks an archive topic. It fails if the topic is missing or would erase records by
    /// compaction.
    pub async fn archive(&self, name: &str) -> Result<Archive, Error> {
        let (id, topic) =
            (self.topic(name).await?.partitions.into_values().next(), name.to_owned());
        let settings = match self.run_blocking(move |admin| admin.topic_settings(&topic)).await {
            Err(Error::Denied { .. }) => {
                return Ok(Archive { id, short_retention: None, is_unreadable: true });
            }
            settings => settings?,
        };
        if settings.get("cleanup.policy").is_some_and(|policy| policy.contains("compact")) {
            return Err(Error::Compacts { topic: name.to_owned() });
        }
        // Kafka writes "no limit" as -1, which does not parse as `u64` and so becomes `None`.
        let limit = |setting: &str| settings.get(setting)?.parse::<u64>().ok();
        let age = limit("retention.ms").map(Duration::from_millis);
        let short_retention = (age.filter(|age| *age < SHORTEST_RETENTION))
            .map(|age| format!("retention.ms of {}", format_duration(age)))
            .or(limit("retention.bytes").map(|bytes| format!("retention.bytes of {bytes}")))
            .map(|setting| Error::ShortRetention { topic: name.to_owned(), setting });
        Ok(Archive { id, short_retention, is_unreadable: false })
    }

    /// Like [`Self::archive`], but creates the topic if it is missing. The new topic keeps its
    /// records forever, accepts the largest that Offramp can write, and has as many replicas as the
    /// queue's own topics.
    pub async fn ensure_archive(&self, name: &str, queue: &Arc<Queue>) -> Result<Archive, Error> {
        match self.archive(name).await {
            Err(Error::UnknownTopic { .. }) => {
                self.create_archive(name, queue, false).await.map(|()| Archive::default())
            }
            other => other,
        }
    }

    /// Asks the broker whether [`Self::ensure_archive`] could create the topic, without creating
    /// it.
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
        self.run_blocking(move |admin| admin.create(&topic, replicas, only_validate)).await
    }
}

impl AdminClient {
    /// The topic's settings by name. The map is empty if the broker does not support the request.
    fn topic_settings(&self, topic: &str) -> Result<BTreeMap<String, String>, Error> {
        let (what, mut settings) =
            (format!("reading the settings of topic {topic}"), BTreeMap::new());
        // SAFETY: the request copies the resource, and the results live as long as the event.
        unsafe {
            let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
            let resource = sys::rd_kafka_ConfigResource_new(kind, c_string(topic).as_ptr());
            let mut resource = NativeBox::new(resource, sys::rd_kafka_ConfigResource_destroy);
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
        // A replica or partition count of -1 selects the broker's default.
        let replicas = if replicas == 0 { -1 } else { replicas as i32 };
        // SAFETY: the request copies the new topic, and the results live as long as the event.
        unsafe {
            let new =
                sys::rd_kafka_NewTopic_new(c_string(topic).as_ptr(), -1, replicas, null_mut(), 0);
            let mut new = NativeBox::new(new, sys::rd_kafka_NewTopic_destroy);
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
