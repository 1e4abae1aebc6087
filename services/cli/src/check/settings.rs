//! The part of `offramp check` that needs no server, and is all that `--offline` runs.

use std::sync::Arc;

use offramp_config::{Config, Handler, Queue};
use offramp_core::{Delivery, Order};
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
    for queue in queues {
        if let Some(setting) = limit_on_priority(queue) {
            let otherwise = match queue.order {
                Order::Auto => {
                    ", or set order = \"none\" if a key's messages may overtake each other"
                }
                _ => "",
            };
            findings.note(format_args!(
                "queue {}: under `{setting}`, priority covers the staged messages and whole \
                 topics, not the backlog in Kafka; give urgent messages a topic of their \
                 own{otherwise}",
                queue.name
            ));
        }
    }
    Ok(findings)
}

/// For a queue whose records carry priorities, the setting that prevents it from reading ahead in
/// Kafka for urgent ones, if there is such a setting.
fn limit_on_priority(queue: &Queue) -> Option<&'static str> {
    let by_record = queue.rules.header.is_some() || queue.rules.field.is_some();
    match (queue.order, queue.delivery) {
        _ if !by_record || queue.rules.levels.len() < 2 => None,
        (Order::None, Delivery::AtMostOnce) => Some("delivery = \"at-most-once\""),
        (Order::None, _) => None,
        _ => Some("order"),
    }
}
