//! A client of NATS that records scale events, and can make up its own.

use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Nats, QUEUE, unique, wait};

/// The `data` of an event.
#[derive(Clone, Debug, Deserialize)]
pub struct Scale {
    pub queue: String,
    pub service: String,
    pub current: u32,
    pub desired: u32,
    pub backlog: u64,
    pub reason: String,
}

/// Has every event since it was made.
pub struct ScaleEvents {
    client: async_nats::Client,
    heard: Arc<Mutex<Vec<async_nats::Message>>>,
}

impl ScaleEvents {
    pub fn subscribe(nats: &Nats) -> Self {
        let heard = Arc::<Mutex<Vec<_>>>::default();
        let client = wait::block_on(async {
            let client = async_nats::connect(nats.url()).await.unwrap();
            let mut messages = client.subscribe("offramp.scale.>").await.unwrap();
            client.flush().await.unwrap();
            let heard = heard.clone();
            tokio::spawn(async move {
                while let Some(message) = messages.next().await {
                    heard.lock().unwrap().push(message);
                }
            });
            client
        });
        Self { client, heard }
    }

    /// The events of one service of [`QUEUE`], each checked to be a CloudEvent of Offramp's.
    #[track_caller]
    pub fn of(&self, service: &str) -> Vec<Scale> {
        let subject = format!("offramp.scale.{QUEUE}.{service}");
        let read = |message: &async_nats::Message| {
            let event: Value = serde_json::from_slice(&message.payload).unwrap();
            let envelope = ["specversion", "type", "source"].map(|name| event[name].as_str());
            assert_eq!(envelope, ["1.0", "offramp.scale.v1", "offramp/lag-monitor"].map(Some));
            assert!(event["id"].is_string());
            event["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
            let content_type = message.headers.as_ref().and_then(|all| all.get("Content-Type"));
            assert_eq!(content_type.unwrap().as_str(), "application/cloudevents+json");
            let scale = Scale::deserialize(&event["data"]).unwrap();
            assert!(scale.queue == QUEUE && scale.service == service && !scale.reason.is_empty());
            scale
        };
        let heard = self.heard.lock().unwrap();
        heard.iter().filter(|message| *message.subject == subject).map(read).collect()
    }

    /// Waits until the latest event for the workers is as wanted.
    #[track_caller]
    pub fn await_workers(&self, what: &str, holds: impl Fn(&Scale) -> bool) -> Scale {
        wait::some(&format!("an event with {what}"), || self.of("worker").pop().filter(&holds))
    }

    /// An event as the lag monitor would make it, so many seconds ago.
    pub fn make(service: &str, desired: i64, age_seconds: i64) -> Value {
        json!({
            "specversion": "1.0",
            "type": "offramp.scale.v1",
            "source": "offramp/lag-monitor",
            "id": unique("event"),
            "time": jiff::Timestamp::now() - jiff::SignedDuration::from_secs(age_seconds),
            "data": {
                "queue": QUEUE,
                "service": service,
                "current": 0,
                "desired": desired,
                "backlog": 0,
                "reason": "a test says so",
            },
        })
    }

    pub fn publish(&self, service: &str, payload: impl ToString) {
        let subject = format!("offramp.scale.{QUEUE}.{service}");
        wait::block_on(async {
            self.client.publish(subject, payload.to_string().into()).await.unwrap();
            self.client.flush().await.unwrap();
        });
    }
}
