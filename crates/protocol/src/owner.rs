//! The deployment that a queue's state in Redis belongs to. It is recorded so that two deployments
//! that share a Redis and a queue name by mistake do not mix their messages.

use serde::{Deserialize, Serialize};

use crate::stored::stored_as_json;

stored_as_json!(Owner, "owner", version 1);

/// What the committer records of its deployment. The group and the cluster are stored separately,
/// as [`Owner::origin`]. If only that is stored, the other fields are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owner {
    #[serde(skip)]
    pub group: String,
    /// The id of the Kafka cluster.
    #[serde(skip)]
    pub cluster: String,
    /// `kafka.brokers`, which stands for the cluster while Kafka does not answer.
    pub brokers: String,
    /// `redis.deployment`.
    pub deployment: Option<String>,
    /// The `topics` setting, and the topics that it has found.
    pub topics: String,
    pub found_topics: Vec<String>,
}

impl Owner {
    pub fn origin(&self) -> String {
        format!("group {} of cluster {}", self.group, self.cluster)
    }

    /// Fills in the group and the cluster from what [`Self::origin`] wrote.
    pub fn with_origin(self, origin: &str) -> Option<Self> {
        let (group, cluster) = origin.strip_prefix("group ")?.rsplit_once(" of cluster ")?;
        Some(Self { group: group.to_owned(), cluster: cluster.to_owned(), ..self })
    }
}
