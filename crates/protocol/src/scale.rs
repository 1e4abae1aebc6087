//! The lag monitor's decision on how many replicas a service needs, as it is stored in Redis and as
//! it is sent to the scaler over NATS.

use std::time::Duration;

use offramp_core::Timestamp;
use serde::{Deserialize, Serialize};

use crate::instant;
use crate::stored::stored_as_json;

stored_as_json!(StoredScale, "scale decision", version 1);

/// The lag monitor's decision for one service of one queue: the `data` of a scale event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scale {
    pub queue: String,
    /// `worker` or `ingestor`.
    pub service: String,
    /// The replicas that Redis has heard from.
    pub current: u32,
    pub desired: u32,
    /// The messages that wait for this service.
    pub backlog: u64,
    pub reason: String,
}

impl Scale {
    /// A decision older than this is stale, and must not be acted on.
    pub const FRESH_FOR: Duration = Duration::from_secs(15);

    /// The NATS subject of a service's events; `*` stands for any queue or service.
    pub fn subject(queue: &str, service: &str) -> String {
        format!("offramp.scale.{queue}.{service}")
    }
}

/// A decision, and when it was made on Redis's clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredScale(pub Scale, #[serde(with = "crate::layout")] pub Timestamp);

/// A structured CloudEvent that carries a [`Scale`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScaleEvent {
    specversion: String,
    #[serde(rename = "type")]
    kind: String,
    source: String,
    pub id: String,
    pub time: jiff::Timestamp,
    pub data: Scale,
}

impl ScaleEvent {
    pub const CONTENT_TYPE: &str = "application/cloudevents+json";
    const SPECIFICATION: &str = "1.0";
    const KIND: &str = "offramp.scale.v1";

    pub fn new(id: String, time: Timestamp, data: Scale) -> Self {
        Self {
            specversion: Self::SPECIFICATION.to_owned(),
            kind: Self::KIND.to_owned(),
            source: "offramp/lag-monitor".to_owned(),
            id,
            time: instant(time),
            data,
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("writing to a vector cannot fail")
    }

    /// The error says what is wrong with the event.
    pub fn from_json(bytes: &[u8]) -> Result<Self, String> {
        let event: Self = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if event.specversion != Self::SPECIFICATION || event.kind != Self::KIND {
            return Err(format!("it is no CloudEvent 1.0 of the type {}", Self::KIND));
        }
        Ok(event)
    }
}
