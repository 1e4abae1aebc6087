//! What every Kafka client is built from.

use std::sync::{Mutex, PoisonError};

use offramp_config::Kafka;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::types::RDKafkaConfRes;
use rdkafka::{ClientConfig, ClientContext};
use tracing::debug;

use crate::Error;
use crate::error::Denial;

/// The brokers and the user's properties, each of which librdkafka has accepted.
pub(crate) fn client_config(kafka: &Kafka) -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", kafka.brokers.expose()?);
    config.set("client.id", "offramp").set("socket.keepalive.enable", "true");
    // A broker that hangs up, as on a wrong security.protocol, is only logged, and at this level.
    if !matches!(config.log_level, RDKafkaLogLevel::Debug) {
        config.set_log_level(RDKafkaLogLevel::Info);
    }
    for (name, secret) in &kafka.properties {
        let value = secret.expose()?;
        // One at a time, so that the error can name the setting and leave out its value.
        match ClientConfig::new().set(name, &value).create_native_config() {
            Ok(_) => config.set(name, value),
            Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..)) => {
                let problem = "librdkafka has no such property; see its CONFIGURATION.md";
                return Err(secret.error(problem).into());
            }
            Err(KafkaError::ClientConfig(_, problem, ..)) => {
                return Err(secret.error(problem.replace(&format!("\"{value}\" "), "")).into());
            }
            Err(_) => return Err(secret.error("librdkafka cannot take this value").into()),
        };
    }
    Ok(config)
}

/// The same for a consumer that joins no group, which members' settings would only trip up.
pub(crate) fn outsider_config(kafka: &Kafka) -> Result<ClientConfig, Error> {
    let mut config = client_config(kafka)?;
    for name in
        ["max.poll.interval.ms", "session.timeout.ms", "group.protocol", "group.remote.assignor"]
    {
        config.remove(name);
    }
    Ok(config)
}

/// Only its periodic refresh, by default every 5 minutes, shows a consumer a new partition.
pub(crate) const METADATA_REFRESH_MILLIS: u32 = 5000;

/// Sets a property unless the user has.
pub(crate) fn set_default(config: &mut ClientConfig, name: &str, value: impl ToString) {
    if config.get(name).is_none() {
        config.set(name, value.to_string());
    }
}

/// A client that cannot be created has properties that do not fit together, or a missing file.
pub(crate) fn creation_error(error: KafkaError) -> Error {
    let problem = match error {
        KafkaError::ClientCreation(problem) => problem,
        KafkaError::ClientConfig(_, _, name, _) => format!("librdkafka refused {name}"),
        other => other.to_string(),
    };
    offramp_config::Error::new(format!("kafka.properties: {problem}")).into()
}

/// Keeps librdkafka's last complaint, which explains a later time-out, and keeps its stream of
/// repeats out of the log (`RUST_LOG=librdkafka=debug` shows them).
#[derive(Debug, Default)]
pub(crate) struct LastError {
    last: Mutex<Option<(RDKafkaErrorCode, String)>>,
}

impl LastError {
    /// The error for a request that got no answer.
    pub(crate) fn explain_silence(&self, brokers: &str) -> Error {
        let brokers = brokers.to_owned();
        match self.last.lock().unwrap_or_else(PoisonError::into_inner).clone() {
            Some((RDKafkaErrorCode::Authentication, reason)) => {
                Error::Denied { what: Denial::Login, reason }
            }
            Some((_, reason)) => Error::Unreachable { brokers, reason },
            None => Error::Unreachable { brokers, reason: "no answer in time".to_owned() },
        }
    }

    fn note(&self, code: RDKafkaErrorCode, reason: &str) {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        // A refusal says more than the hang-up after it, or than another broker that is down.
        if is_refusal(code) || !last.as_ref().is_some_and(|(code, _)| is_refusal(*code)) {
            *last = Some((code, reason.split(" (after ").next().unwrap_or(reason).to_owned()));
        }
    }

    /// A broker has answered, so what went before explains nothing any more.
    pub(crate) fn forget(&self) {
        *self.last.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl ClientContext for LastError {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        debug!(target: "librdkafka", "{facility}: {message}");
        if facility == "FAIL" && message.contains("Disconnected") {
            let reason = message.split_once("]: ").map_or(message, |(_thread, reason)| reason);
            self.note(RDKafkaErrorCode::BrokerTransportFailure, reason);
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!(target: "librdkafka", "{error}: {reason}");
        // "All brokers are down" follows the real cause and would hide it.
        let code = error.rdkafka_error_code().filter(|c| *c != RDKafkaErrorCode::AllBrokersDown);
        if let Some(code) = code {
            self.note(code, reason);
        }
    }
}

impl ConsumerContext for LastError {}

fn is_refusal(code: RDKafkaErrorCode) -> bool {
    matches!(code, RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(property: &str) -> String {
        let queue = "[queues.q]\ntopics = ['t']\nhandler.type = 'noop'";
        let config =
            offramp_config::Config::parse(&format!("[kafka.properties]\n{property}\n{queue}"));
        client_config(&config.unwrap().kafka).unwrap_err().to_string()
    }

    #[test]
    fn a_wrong_property_is_named_without_its_value() {
        for property in ["sasl.pasword", "security.protocol", "linger.ms", "debug", "log_level"] {
            let error = refusal(&format!("{property} = 'hunter2'"));
            assert!(error.starts_with(&format!("kafka.properties.{property}: ")), "{error}");
            assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
        }
    }
}
