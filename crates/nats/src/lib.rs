//! Scale events over NATS, and the only user of async-nats. Internal: nothing here is a stable API.
//!
//! Each event carries an absolute count and is repeated, so nothing here queues or resends one.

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

/// A connection that comes back by itself after an outage.
pub struct Link(Client);

/// The events of one queue.
pub struct Subscription(Subscriber);

impl Server {
    /// Waits until the server lets this process in. Outages show in `health`, now and later.
    pub async fn link(&self, health: &Health) -> Link {
        let nats = health.watch(self.name());
        loop {
            let watcher = nats.clone();
            let connected = self.connect(move |event| note(&watcher, event)).await;
            match nats.observe(connected) {
                Some(client) => return Link(client),
                None => sleep(RETRY_PAUSE).await,
            }
        }
    }
}

fn note(nats: &Dependency, event: Event) {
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
    fn is_up(&self) -> bool {
        self.0.connection_state() == State::Connected
    }

    /// Sends the event, or drops it: one that waited out an outage would arrive stale.
    pub async fn publish(&self, event: &ScaleEvent) {
        if self.is_up() {
            let mut headers = HeaderMap::new();
            headers.insert("Content-Type", ScaleEvent::CONTENT_TYPE);
            let subject = Scale::subject(&event.data.queue, &event.data.service);
            let sending = self.0.publish_with_headers(subject, headers, event.to_json().into());
            let _ = timeout(RETRY_PAUSE, sending).await;
        }
    }

    /// `None` if the connection has ended for good.
    pub async fn subscribe(&self, queue: &str) -> Option<Subscription> {
        self.0.subscribe(Scale::subject(queue, "*")).await.ok().map(Subscription)
    }
}

impl Subscription {
    /// The next event, or what is wrong with it. `None` if the connection has ended for good.
    pub async fn next(&mut self) -> Option<Result<ScaleEvent, String>> {
        let message = self.0.next().await?;
        Some(ScaleEvent::from_json(&message.payload).and_then(|event| {
            let fits = *message.subject == Scale::subject(&event.data.queue, &event.data.service);
            fits.then_some(event).ok_or_else(|| "its data does not match its subject".to_owned())
        }))
    }
}
