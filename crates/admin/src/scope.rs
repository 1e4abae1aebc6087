//! Which part of a queue an operator means.

use offramp_core::Scope;

use crate::{Admin, Error};

impl Admin {
    /// Checks the topic against the settings, and names it where a partition can mean only one.
    pub(crate) fn resolve(&self, scope: &Scope) -> Result<Scope, Error> {
        let topics = &self.queue.topics;
        let topic = match (scope.topic.as_deref().map(str::trim), scope.partition, topics.names()) {
            (Some(topic), ..) if topics.matches(topic) || topic == self.queue.redrive_topic => {
                Some(topic.to_owned())
            }
            (Some(_), ..) => return Err(self.no_such(scope)),
            (None, Some(_), [only]) if !topics.has_patterns() => Some(only.clone()),
            (None, ..) => None,
        };
        Ok(Scope { topic, partition: scope.partition })
    }

    pub(crate) fn no_such(&self, scope: &Scope) -> Error {
        let (name, topics) = (&self.queue.name, &self.queue.topics);
        let scope = if scope.is_whole() { "any partition".to_owned() } else { scope.to_string() };
        Error::Refused(format!(
            "the queue {name} does not read {scope}; its topics are {topics}, and offramp status lists their partitions"
        ))
    }
}
