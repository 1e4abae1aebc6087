//! A commit that Kafka has confirmed, for the processes that do not talk to Kafka.

use offramp_core::{Offset, Standing, TopicId};
use serde::{Deserialize, Serialize};

/// Every message of the partition below `position` is finished, whatever becomes of Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confirmed {
    pub generation: u32,
    pub topic_id: TopicId,
    pub position: Offset,
}

impl From<&Standing> for Confirmed {
    fn from(standing: &Standing) -> Self {
        let Standing { generation, topic_id, .. } = *standing;
        Self { generation, topic_id, position: standing.position() }
    }
}
