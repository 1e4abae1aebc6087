//! What can go wrong with Kafka, sorted by what to do about it.

/// Each message names the cause and the remedy, and none holds a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Config(#[from] offramp_config::Error),

    #[error("cannot reach Kafka at {brokers}: {reason}; {}", way_to_reach(brokers, reason))]
    Unreachable { brokers: String, reason: String },

    #[error("Kafka refused {what}: {reason}; {}", way_to_be_allowed(what))]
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

    /// This too may be the fault of another record of its batch.
    #[error("topic {topic} refused a record as invalid; a compacted topic needs a key")]
    Invalid { topic: String },

    #[error(
        "topic {topic} has cleanup.policy=compact, which would erase all but the last letter of \
         each key; set its cleanup.policy to delete"
    )]
    Compacts { topic: String },

    #[error(
        "topic {topic} has a {setting}, so Kafka deletes letters that nobody may have seen; set its \
         retention.ms and retention.bytes to -1"
    )]
    ShortRetention { topic: String, setting: String },

    /// Kafka takes a commit from outside a group only while the group is empty.
    #[error("group {group} has members; stop them, or give the queue another group")]
    GroupInUse { group: String },

    #[error("the broker allows less commit metadata than Offramp wrote")]
    MetadataTooLarge,

    #[error("Kafka does not support {what}: {reason}")]
    Unsupported { what: String, reason: String },

    #[error("Kafka failed {what}: {reason}")]
    Other { what: String, reason: String },
}

impl Error {
    pub fn is_refused_login(&self) -> bool {
        matches!(self, Self::Denied { what, .. } if what == LOGIN)
    }
}

/// The `what` of a refused login.
pub(crate) const LOGIN: &str = "the login";

fn way_to_be_allowed(what: &str) -> &'static str {
    match what {
        LOGIN => "correct sasl.username, sasl.password and sasl.mechanism in kafka.properties",
        _ => "grant Offramp's user the permission with an ACL (`offramp check` names it)",
    }
}

/// librdkafka has one code for all of these. Its words start with `[PROTOCOL://]HOST:PORT/ID: `.
fn way_to_reach(brokers: &str, reason: &str) -> &'static str {
    let says = |words| reason.contains(words);
    let broker = reason.split_once(": ").and_then(|(broker, _)| broker.rsplit_once('/'));
    let is_advertised = broker.is_some_and(|(address, id)| {
        let address = address.rsplit('/').next().unwrap_or(address);
        id.parse::<u32>().is_ok() && !brokers.split(',').any(|known| known.ends_with(address))
    });
    if says("certificate verify failed") {
        "name its authority in ssl.ca.location, and use a host name that is in its certificate"
    } else if says("alert") {
        "give a certificate that it trusts in ssl.certificate.location and ssl.key.location"
    } else if is_advertised {
        "check that this broker is running, and that its advertised.listeners can be reached"
    } else if says("SSL handshake") || says("Disconnected") || says("Invalid response size") {
        "check that it is running, and that security.protocol in kafka.properties fits the listener"
    } else {
        "check kafka.brokers and that it is running"
    }
}
