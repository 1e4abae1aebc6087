//! Kafka's failures as problems, in the same words whoever meets them.

use offramp_config::Queue;
use offramp_core::{Timestamp, count};
use offramp_kafka::{Catalog, Error};
use offramp_protocol::{Code, Problem};

use crate::KafkaView;

/// Kafka's errors end with their remedy, after a semicolon.
pub fn kafka_problem(code: Code, error: &Error, now: Timestamp) -> Problem {
    let text = error.to_string();
    let (message, remedy) = text.rsplit_once("; ").unwrap_or((&text, "see the broker's log"));
    let code = match (code, error) {
        (Code::KafkaDown, Error::Denied { .. }) => Code::KafkaDenied,
        _ => code,
    };
    Problem::new(code, now, message, remedy)
}

pub fn missing_topics(queue: &Queue, catalog: &Catalog, now: Timestamp) -> Vec<Problem> {
    let has_none = catalog.partitions.keys().all(|of| *of.topic == queue.redrive_topic);
    if has_none && catalog.unusable.is_empty() {
        let remedy = format!("create one, or correct queues.{}.topics", queue.name);
        return vec![Problem::new(
            Code::TopicMissing,
            now,
            format!("no topic matches {}", queue.topics),
            remedy,
        )];
    }
    let problem = |(topic, error): (&String, _)| {
        kafka_problem(Code::TopicMissing, error, now).in_topic(topic)
    };
    catalog.unusable.iter().map(problem).collect()
}

pub(crate) fn open_transactions(
    kafka: &KafkaView,
    now: Timestamp,
) -> impl Iterator<Item = Problem> {
    kafka.long_transactions.iter().map(move |partition| {
        let (from, end) = (kafka.stable_ends[partition], kafka.ends[partition]);
        let message = format!(
            "a producer's transaction is open at offset {from} of {partition}, so {} records from there on cannot be read yet",
            count(end.abs_diff(from))
        );
        let remedy = "they run when it commits, aborts or times out; if it hangs, kafka-transactions.sh finds and aborts it";
        Problem::new(Code::OpenTransaction, now, message, remedy).at(partition, from)
    })
}
