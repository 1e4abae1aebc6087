//! Under `priority.topics`, lower priorities wait while a more urgent topic has unread records.

use foldhash::HashMap;

use super::super::partitions::PartitionHandle;
use crate::{Priority, Timestamp};

/// The partitions whose ingestor has said that more records are on their way.
#[derive(Debug, Default)]
pub(super) struct UnreadTopics {
    /// The priority of each one's topic, and until when its ingestor is believed.
    partitions: HashMap<PartitionHandle, (Priority, Timestamp)>,
}

impl UnreadTopics {
    pub fn set(&mut self, partition: PartitionHandle, unread: Option<(Priority, Timestamp)>) {
        match unread {
            Some(unread) => self.partitions.insert(partition, unread),
            None => self.partitions.remove(&partition),
        };
    }

    /// Forgets the partitions whose ingestor has gone silent. No wait is left longer than until
    /// `latest`, in case the clock was set back.
    pub fn expire(&mut self, now: Timestamp, latest: Timestamp) {
        self.partitions.retain(|_, (_, until)| {
            *until = latest.min(*until);
            *until > now
        });
    }

    pub fn most_urgent(&self) -> Option<Priority> {
        self.partitions.values().map(|(priority, _)| *priority).min()
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.partitions.values().map(|(_, until)| *until).min()
    }
}
