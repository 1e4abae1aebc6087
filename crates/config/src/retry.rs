//! A queue's `retry` table.

use offramp_core::{Delivery, OnFailure, Order, RetryPolicy};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::setting::Setting;
use crate::values::{Integer, TimeSpan, parse};
use crate::{Error, check_topic_name, format_duration};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct RetrySettings {
    /// Attempts before giving up; 0 retries until success.
    #[schemars(extend("default" = 25))]
    max_attempts: Integer<u32, 0, { u32::MAX as u64 }>,
    /// The wait after the first failure; it doubles, with jitter.
    #[schemars(extend("default" = "1s"))]
    backoff: TimeSpan,
    /// The longest wait between attempts.
    #[schemars(extend("default" = "10m"))]
    max_backoff: TimeSpan,
    /// The longest wait that a handler may ask for.
    #[schemars(extend("default" = "24h"))]
    max_retry_after: TimeSpan<1>,
    /// What giving up means; by default dead-letter, or hold under key or partition order.
    on_failure: Option<OnFailureChoice>,
    /// The dead-letter topic; by default `<group>.dead`.
    #[serde(default, deserialize_with = "topic_name")]
    pub dead_letter: Option<String>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum OnFailureChoice {
    DeadLetter,
    Hold,
}

impl RetrySettings {
    pub fn resolve(
        &self,
        table: &Setting,
        delivery: Delivery,
        order: Order,
    ) -> Result<RetryPolicy, Error> {
        let mut max_attempts = self.max_attempts.0;
        let mut on_failure = match (self.on_failure, order) {
            (Some(OnFailureChoice::DeadLetter), _) | (None, Order::Auto | Order::None) => {
                OnFailure::DeadLetter
            }
            (Some(OnFailureChoice::Hold), _) | (None, Order::Key | Order::Partition) => {
                OnFailure::Hold
            }
        };
        if delivery == Delivery::AtMostOnce {
            let attempts = table.at("max_attempts");
            if attempts.is_written && max_attempts != 1 {
                return Err(attempts.error("at-most-once makes one attempt; remove this setting"));
            }
            if let Some(OnFailureChoice::Hold) = self.on_failure {
                let problem = "under at-most-once a failure is a dead letter; remove it";
                return Err(table.at("on_failure").error(problem));
            }
            (max_attempts, on_failure) = (1, OnFailure::DeadLetter);
        }

        let (mut backoff, mut max_backoff) = (self.backoff.0, self.max_backoff.0);
        if backoff > max_backoff {
            // If only one of the two is written, the default of the other is moved to match it.
            match (table.at("backoff").is_written, table.at("max_backoff").is_written) {
                (true, true) => {
                    let problem = format!("must be at least backoff, {}", format_duration(backoff));
                    return Err(table.at("max_backoff").error(problem));
                }
                (true, false) => max_backoff = backoff,
                (false, _) => backoff = max_backoff,
            }
        }
        let max_retry_after = self.max_retry_after.0;
        Ok(RetryPolicy { max_attempts, backoff, max_backoff, max_retry_after, on_failure })
    }
}

fn topic_name<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    parse(from, |name| check_topic_name(name).map(|()| Some(name.to_owned())))
}
