//! Carries scale events from the lag monitor to the scaler over NATS. This is the only crate that
//! uses async-nats. It is internal: nothing here is a stable API.
//!
//! Each event carries an absolute replica count and is repeated regularly, so a lost event does no
//! harm and nothing here queues or resends one.

mod server;

use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Client, Event, HeaderMap, Subscriber};
use futures_util::StreamExt;
use offramp_protocol::{Scale, ScaleEvent};
use offramp_runtime::{Dependency, Health};
use tokio::time::{sleep, timeout};
use tracing::warn;

pub use crate::server::{Error, Server};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A connection to NATS that reconnects by itself after an outage.
pub struct Link(Client);

/// A subscription to the scale events of one queue.
pub struct Subscription(Subscriber);

impl Server {
    /// Connects, retrying until it succeeds. This and any later outage are reported to `health`.
    pub async fn link(&self, health: &Health) -> Link {
        let nats = health.watch(self.name());
        loop {
            let watcher = nats.clone();
            let connected = self.connect(move |event| update_health(&watcher, event)).await;
            match nats.observe(connected) {
                Some(client) => return Link(client),
                None => sleep(RETRY_PAUSE).await,
            }
        }
    }
}

fn update_health(nats: &Dependency, event: Event) {
    match event {
        Event::Connected => nats.ok(),
        Event::Disconnected => nats.failed(&"the connection was lost"),
        Event::ClientError(error) => nats.failed(&error),
        Event::ServerError(error) => {
            warn!("{error}; this user must be allowed to use {}", Scale::subject("*", "*"));
        }
        _ => {}
    }
}

impl Link {
    fn is_connected(&self) -> bool {
        self.0.connection_state() == State::Connected
    }

    /// Sends the event, or drops it if NATS is down, since it would be stale after the outage.
    pub async fn publish(&self, event: &ScaleEvent) {
        if self.is_connected() {
            let mut headers = HeaderMap::new();
            headers.insert("Content-Type", ScaleEvent::CONTENT_TYPE);
            let subject = Scale::subject(&event.data.queue, &event.data.service);
            let sending = self.0.publish_with_headers(subject, headers, event.to_json().into());
            let _ = timeout(RETRY_PAUSE, sending).await;
        }
    }

    /// Subscribes to a queue's events. Returns `None` if the connection has ended for good.
    pub async fn subscribe(&self, queue: &str) -> Option<Subscription> {
        self.0.subscribe(Scale::subject(queue, "*")).await.ok().map(Subscription)
    }
}

impl Subscription {
    /// The next event, or what is wrong with it. `None` if the connection has ended for good.
    pub async fn next(&mut self) -> Option<Result<ScaleEvent, String>> {
        let message = self.0.next().await?;
        Some(ScaleEvent::from_json(&message.payload).and_then(|event| {
            let matches_subject =
                *message.subject == Scale::subject(&event.data.queue, &event.data.service);
            matches_subject
                .then_some(event)
                .ok_or_else(|| "its data does not match its subject".to_owned())
        }))
    }
}
