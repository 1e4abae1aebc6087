//! An `http` handler for batches that notes every message that reaches it.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::{Json, Router};
use offramp_tests::free_port;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

/// Keeps calls open, so that a fault finds some under way.
const LATENCY: Duration = Duration::from_millis(20);

pub struct Witness {
    pub port: u16,
    seen: Arc<Mutex<Vec<Sighting>>>,
    _server: Runtime,
}

#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub number: u64,
    pub at: Instant,
}

#[derive(Deserialize)]
struct Message {
    value: String,
}

impl Witness {
    pub fn start() -> Self {
        let (port, seen) = (free_port(), Arc::<Mutex<Vec<_>>>::default());
        let noted = seen.clone();
        let handle = async move |Json(messages): Json<Vec<Message>>| {
            let at = Instant::now();
            let sighting =
                |message: &Message| Sighting { number: message.value.parse().unwrap(), at };
            noted.lock().unwrap().extend(messages.iter().map(sighting));
            tokio::time::sleep(LATENCY).await;
        };
        let server = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = server.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, port))).unwrap();
        server.spawn(axum::serve(listener, Router::new().fallback(handle)).into_future());
        Self { port, seen, _server: server }
    }

    /// In the order of their arrival.
    pub fn sightings(&self) -> Vec<Sighting> {
        self.seen.lock().unwrap().clone()
    }
}
