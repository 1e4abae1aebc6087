//! Creates topics, and reads their settings.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Arc;

use offramp_config::Queue;
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;

use crate::admin::{AdminClient, NativeBox, c_string, slice, text};
use crate::{Cluster, Error};

pub(crate) struct NewTopic {
    pub name: String,
    /// `None` selects the broker's default.
    pub partitions: Option<i32>,
    pub settings: Vec<(&'static str, String)>,
}

impl Cluster {
    /// Creates a topic with as many replicas as the queue's own topics, unless it exists.
    pub(crate) async fn create(
        &self,
        topic: NewTopic,
        queue: &Arc<Queue>,
        only_validate: bool,
    ) -> Result<(), Error> {
        let replicas = self.sources(queue).await?.replicas;
        self.run_blocking(move |admin| admin.create(&topic, replicas, only_validate)).await
    }
}

impl AdminClient {
    /// The topic's settings by name. The map is empty if the broker does not support the request.
    pub fn topic_settings(&self, topic: &str) -> Result<BTreeMap<String, String>, Error> {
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

    fn create(&self, topic: &NewTopic, replicas: usize, only_validate: bool) -> Result<(), Error> {
        let (what, partitions) =
            (format!("creating topic {}", topic.name), topic.partitions.unwrap_or(-1));
        // A replica or partition count of -1 selects the broker's default.
        let replicas = if replicas == 0 { -1 } else { replicas as i32 };
        // SAFETY: the request copies the new topic, and the results live as long as the event.
        unsafe {
            let new = sys::rd_kafka_NewTopic_new(
                c_string(&topic.name).as_ptr(),
                partitions,
                replicas,
                null_mut(),
                0,
            );
            let mut new = NativeBox::new(new, sys::rd_kafka_NewTopic_destroy);
            for (name, value) in &topic.settings {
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
