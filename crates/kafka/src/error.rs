//! What can go wrong with Kafka, sorted by what to do about it.

/// Each message names the cause and the remedy, and none holds a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Config(#[from] offramp_config::Error),

    #[error(
        "cannot reach Kafka at {brokers}: {reason}; check kafka.brokers and that it is running"
    )]
    Unreachable { brokers: String, reason: String },

    #[error(
        "Kafka refused {what}: {reason}; check the credentials in kafka.properties and their ACLs"
    )]
    Denied { what: String, reason: String },

    #[error("topic {topic} does not exist; create it, or check its name")]
    UnknownTopic { topic: String },

    #[error("topic {topic} has no partition {partition}; they are numbered from 0")]
    UnknownPartition { topic: String, partition: i32 },

    /// The broker judges a whole batch, so a small record can share the fate of others that were
    /// sent with it; sent alone, it is judged alone.
    #[error(
        "a record of {bytes} bytes is too large for topic {topic}; raise its max.message.bytes"
    )]
    TooLarge { topic: String, bytes: usize },

    /// Kafka takes a commit from outside a group only while the group is empty.
    #[error("group {group} has members; stop them, or give the queue another group")]
    GroupInUse { group: String },

    #[error("the broker allows less commit metadata than Offramp wrote")]
    MetadataTooLarge,

    #[error("Kafka failed {what}: {reason}")]
    Other { what: String, reason: String },
}
