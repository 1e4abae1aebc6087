//! What all of this crate's Kafka clients share: their configuration, and a context that remembers
//! librdkafka's last error.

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

/// Builds a client configuration from the brokers and the user's properties, and checks each
/// property with librdkafka.
pub(crate) fn client_config(kafka: &Kafka) -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", kafka.brokers.expose()?);
    config.set("client.id", "offramp").set("socket.keepalive.enable", "true");
    // When a broker hangs up, as it does on a wrong security.protocol, librdkafka raises no error
    // and only logs it at the info level.
    if !matches!(config.log_level, RDKafkaLogLevel::Debug) {
        config.set_log_level(RDKafkaLogLevel::Info);
    }
    config.extend(crate::properties_file::translate(kafka)?.properties);
    for (name, secret) in &kafka.properties {
        let value = secret.expose()?;
        // Each property is checked alone, so that the error can name it and leave out its value,
        // which may be a secret.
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

/// Like [`client_config`], for a consumer that joins no group. The properties that are meant for
/// group members are removed, because they could conflict with that consumer's own.
pub(crate) fn non_member_config(kafka: &Kafka) -> Result<ClientConfig, Error> {
    let mut config = client_config(kafka)?;
    for name in
        ["max.poll.interval.ms", "session.timeout.ms", "group.protocol", "group.remote.assignor"]
    {
        config.remove(name);
    }
    Ok(config)
}

/// A consumer learns of a new partition only from its periodic metadata refresh, and the default of
/// 5 minutes is too slow for that.
pub(crate) const METADATA_REFRESH_MILLIS: u32 = 5000;

/// Sets a property unless the user has.
pub(crate) fn set_default(config: &mut ClientConfig, name: &str, value: impl ToString) {
    if config.get(name).is_none() {
        config.set(name, value.to_string());
    }
}

/// Reports a client that cannot be created as a configuration error, since the cause is conflicting
/// properties or a missing file.
pub(crate) fn creation_error(error: KafkaError) -> Error {
    let problem = match error {
        KafkaError::ClientCreation(problem) => problem,
        KafkaError::ClientConfig(_, _, name, _) => format!("librdkafka refused {name}"),
        other => other.to_string(),
    };
    offramp_config::Error::new(format!("kafka.properties: {problem}")).into()
}

/// A client context that keeps librdkafka's last error, which explains a later time-out. It also
/// keeps librdkafka's repeated errors out of the log (`RUST_LOG=librdkafka=debug` shows them).
#[derive(Debug, Default)]
pub(crate) struct LastError {
    last: Mutex<Option<(RDKafkaErrorCode, String)>>,
}

impl LastError {
    /// The error for a request that got no answer.
    pub(crate) fn timeout_error(&self, brokers: &str) -> Error {
        let brokers = brokers.to_owned();
        match self.last.lock().unwrap_or_else(PoisonError::into_inner).clone() {
            Some((RDKafkaErrorCode::Authentication, reason)) => {
                Error::Denied { what: Denial::Login, reason }
            }
            Some((_, reason)) => Error::Unreachable { brokers, reason },
            None => Error::Unreachable { brokers, reason: "no answer in time".to_owned() },
        }
    }

    fn record(&self, code: RDKafkaErrorCode, reason: &str) {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        // A login or TLS refusal is kept, because it explains more than the hang-up that follows it
        // or than another broker that is down.
        if is_refusal(code) || !last.as_ref().is_some_and(|(code, _)| is_refusal(*code)) {
            *last = Some((code, reason.split(" (after ").next().unwrap_or(reason).to_owned()));
        }
    }

    /// Forgets the last error. Once a broker has answered, that error explains no later time-out.
    pub(crate) fn clear(&self) {
        *self.last.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl ClientContext for LastError {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        debug!(target: "librdkafka", "{facility}: {message}");
        if facility == "FAIL" && message.contains("Disconnected") {
            let reason = message.split_once("]: ").map_or(message, |(_thread, reason)| reason);
            self.record(RDKafkaErrorCode::BrokerTransportFailure, reason);
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!(target: "librdkafka", "{error}: {reason}");
        // "All brokers are down" follows the real cause and would hide it.
        let code = error.rdkafka_error_code().filter(|c| *c != RDKafkaErrorCode::AllBrokersDown);
        if let Some(code) = code {
            self.record(code, reason);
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
