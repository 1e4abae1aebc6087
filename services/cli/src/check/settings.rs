//! The part of `offramp check` that needs no server, and is all that `--offline` runs.

use std::sync::Arc;

use offramp_config::{Config, Handler, Queue};
use offramp_core::Delivery;
use offramp_store::Store;

use super::Findings;

/// Builds the clients and handlers that the services would build, because the variables and files
/// that the settings refer to are read only then.
pub fn check(config: &Config, queues: &[Arc<Queue>]) -> anyhow::Result<Findings> {
    config.nats.as_ref().map(offramp_nats::Server::new).transpose()?;
    if config.scaler.is_some() {
        offramp_scaler::check(config)?;
    }
    for queue in queues {
        offramp_kafka::validate(&config.kafka, queue)?;
        Store::new(config, queue)?;
        if !matches!(queue.handler, Handler::Rust) {
            offramp_worker::check(config, queue)?;
        }
    }
    let mut findings = Findings::default();
    match &config.path {
        Some(path) => findings.ok(format_args!("{} is valid", path.display())),
        None => findings.ok("the settings are valid"),
    }
    let unused = offramp_kafka::unused_properties(&config.kafka)?.join(", ");
    if !unused.is_empty() {
        findings.note(format_args!(
            "kafka.properties_file: these are not used, since they are for other clients or Offramp \
             decides them itself: {unused}"
        ));
    }
    for queue in queues.iter().filter(|queue| queue.delivery == Delivery::AtMostOnce) {
        let priority = match queue.rules.differ_within_topic() {
            true => {
                "; priority covers the staged messages and whole topics, so give urgent messages a topic of their own"
            }
            false => "",
        };
        findings.note(format_args!(
            "queue {}: at-most-once sets nothing aside and has no use for max_index, so a \
             partition waits once it fills max_staged or max_parked{priority}",
            queue.name
        ));
    }
    Ok(findings)
}
