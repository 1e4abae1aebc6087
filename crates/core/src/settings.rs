//! The queue settings that this crate's rules depend on. `offramp-config` fills them in.

use std::collections::BTreeMap;
use std::time::Duration;

/// A position in [`PriorityRules::levels`]; 0 is the most urgent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(pub u8);

impl Priority {
    /// The most levels that a queue may have.
    pub const LIMIT: usize = 8;

    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// Which messages must run one after another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// As `Key`, apart from messages that ask for a delay of their own.
    #[default]
    Auto,
    None,
    Key,
    Partition,
}

impl Order {
    /// As in the configuration.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::None => "none",
            Self::Key => "key",
            Self::Partition => "partition",
        }
    }

    /// The value shared by all messages that must run in order with this one, given its key hash.
    /// `None` for a message that is unordered.
    #[inline]
    pub(crate) fn chain_key(self, key: u64) -> Option<u64> {
        match self {
            Self::Partition => Some(0),
            Self::Auto | Self::Key => Some(key).filter(|&key| key != 0),
            Self::None => None,
        }
    }
}

/// How often a message may take effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Delivery {
    #[default]
    AtLeastOnce,
    AtMostOnce,
    ExactlyOnce,
}

impl Delivery {
    /// As in the configuration.
    pub fn name(self) -> &'static str {
        match self {
            Self::AtLeastOnce => "at-least-once",
            Self::AtMostOnce => "at-most-once",
            Self::ExactlyOnce => "exactly-once",
        }
    }
}

/// What becomes of a message that will not be tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    DeadLetter,
    /// The message, and the later ones of its key, wait for an operator.
    Hold,
}

/// When a failed message is tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    /// 0 retries until success.
    pub max_attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    /// The longest wait that a handler may ask for.
    pub max_retry_after: Duration,
    pub on_failure: OnFailure,
}

/// How a record gets its priority. The first match wins: header, field, topic, default.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PriorityRules {
    /// Lower-case names, most urgent first; between 1 and [`Priority::LIMIT`] of them.
    pub levels: Vec<String>,
    pub default: Priority,
    pub header: Option<String>,
    /// A field, in the syntax of the configuration.
    pub field: Option<String>,
    /// Header or field values that are not level names, trimmed and in lower case.
    pub values: BTreeMap<String, Priority>,
    pub topics: BTreeMap<String, Priority>,
}

impl Default for PriorityRules {
    /// The rules of a queue without priorities: every message is "normal".
    fn default() -> Self {
        Self {
            levels: vec!["normal".to_owned()],
            default: Priority(0),
            header: None,
            field: None,
            values: BTreeMap::new(),
            topics: BTreeMap::new(),
        }
    }
}
