//! The ids that Kafka chooses.

use std::ffi::CString;
use std::ptr::null;

use rdkafka::bindings as sys;

use super::REQUEST;
use crate::{Kafka, wait};

impl Kafka {
    pub(crate) fn cluster_id(&self) -> String {
        wait::some("the cluster's id", || self.admin.inner().fetch_cluster_id(REQUEST))
    }

    #[expect(
        unsafe_code,
        reason = "rdkafka has no safe call for it, and Kafka's tool takes seconds"
    )]
    pub(crate) fn topic_id(&self, topic: &str) -> u128 {
        let (client, name) = (self.admin.inner().native_ptr(), CString::new(topic).unwrap());
        // SAFETY: the client outlives the collection, the queue and the event, each freed once.
        // The description belongs to the event.
        unsafe {
            let topics = sys::rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1);
            let queue = sys::rd_kafka_queue_new(client);
            sys::rd_kafka_DescribeTopics(client, topics, null(), queue);
            let event = sys::rd_kafka_queue_poll(queue, wait::patience().as_millis() as i32);
            assert!(!event.is_null(), "the broker did not answer");
            assert_eq!(sys::rd_kafka_event_error(event) as i32, 0, "describing {topic} failed");
            let (result, mut count) = (sys::rd_kafka_event_DescribeTopics_result(event), 0);
            let descriptions = sys::rd_kafka_DescribeTopics_result_topics(result, &raw mut count);
            assert_eq!(count, 1);
            let id = sys::rd_kafka_TopicDescription_topic_id(*descriptions);
            let high = sys::rd_kafka_Uuid_most_significant_bits(id) as u64;
            let low = sys::rd_kafka_Uuid_least_significant_bits(id) as u64;
            sys::rd_kafka_event_destroy(event);
            sys::rd_kafka_queue_destroy(queue);
            sys::rd_kafka_TopicCollection_destroy(topics);
            assert!(high != 0 || low != 0, "{topic} has no id");
            u128::from(high) << 64 | u128::from(low)
        }
    }
}
