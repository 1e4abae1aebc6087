//! The messages that the demo produces and its handler receives.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// The tenant that floods the queue, and those that send a little.
pub const NOISY_SHOP: &str = "megastore";
pub const QUIET_SHOPS: [&str; 3] = ["bakery", "florist", "bookshop"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MailKind {
    Receipt,
    Newsletter,
    PasswordReset,
    Reminder,
    Invoice,
    Welcome,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mail {
    pub kind: MailKind,
    pub to: String,
    /// Milliseconds since 1970.
    produced: u64,
}

impl Mail {
    pub fn new(kind: MailKind, to: impl Into<String>) -> Self {
        Self { kind, to: to.into(), produced: now() }
    }

    pub fn age(&self) -> Duration {
        Duration::from_millis(now().saturating_sub(self.produced))
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
