//! Turns Kafka's failures into the problems that `offramp status` shows. Doing it here gives the
//! same wording whichever service meets them.

use offramp_config::Queue;
use offramp_core::Timestamp;
use offramp_protocol::{Code, Problem};

use crate::{Catalog, Error};

impl Error {
    /// This error as a problem of kind `code`. `KafkaDown` becomes `KafkaDenied` if Kafka answered
    /// with a refusal.
    pub fn problem(&self, code: Code, now: Timestamp) -> Problem {
        let code = match (code, self) {
            (Code::KafkaDown, Self::Denied { .. }) => Code::KafkaDenied,
            _ => code,
        };
        let fallback = match self {
            Self::Config(_) => "correct that setting, and restart",
            _ => "see the broker's log",
        };
        Problem::new(code, now, self.description(), self.remedy().unwrap_or(fallback))
    }
}

impl Catalog {
    /// A problem for each of the queue's topics that cannot be read, or one if it has no topic.
    pub fn missing_topics(&self, queue: &Queue, now: Timestamp) -> Vec<Problem> {
        let has_none = self.partitions.keys().all(|of| *of.topic == queue.redrive_topic);
        if has_none && self.unusable.is_empty() {
            let message = format!("no topic matches {}", queue.topics);
            let remedy = format!("create one, or correct queues.{}.topics", queue.name);
            return vec![Problem::new(Code::TopicMissing, now, message, remedy)];
        }
        let problem = |(topic, error): (&String, &Error)| {
            error.problem(Code::TopicMissing, now).in_topic(topic)
        };
        self.unusable.iter().map(problem).collect()
    }
}
