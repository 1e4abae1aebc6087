//! A Rust worker inside the test, for scenarios with many thousands of calls.
//!
//! In a debug build, a worker's exchange with Redis and the prioritizer's answer to it take a few
//! milliseconds of CPU. A key's messages that go to another process finish about one to an exchange.
//! Here many finish in each.

use std::time::{Instant, SystemTime};

use axum::http::{HeaderMap, Method};
use offramp_tests::{Call, QUEUE, Scenario};
use offramp_worker::{Config, Failure, Message, Worker};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::json;
use tokio::runtime::{Builder, Runtime};

/// Leaves the queue to [`start`], so that `offramp run` starts no worker.
pub fn prepare(s: Scenario) -> Scenario {
    s.set("handler", json!({ "type": "rust" }));
    s
}

/// Passes each message to the scenario's handler as a call, until the result is dropped.
#[must_use]
pub fn start(s: &Scenario) -> Runtime {
    let worker = Worker::new(&Config::from_file(s.config.path()).unwrap(), QUEUE).unwrap();
    let direct = s.handler.direct();
    let handle = async move |message: Message| {
        let reply = direct.call(as_call(&message)).await;
        match reply.code() {
            _ if reply.rejects() => Err(Failure::reject("told to reject")),
            200..300 => Ok(()),
            code => Err(Failure::retry(format!("status {code}"))),
        }
    };
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.spawn(async { worker.run(handle, std::future::pending::<()>()).await.unwrap() });
    runtime
}

/// The request that an `http` handler would have sent, without the record's own headers.
fn as_call(message: &Message) -> Call {
    let mut headers = HeaderMap::with_capacity(6);
    headers.insert("offramp-topic", message.topic().parse().unwrap());
    headers.insert("offramp-partition", message.partition().into());
    headers.insert("offramp-offset", message.offset().into());
    headers.insert("offramp-attempt", message.attempt().into());
    headers.insert("offramp-priority", message.priority().parse().unwrap());
    if let Some(key) = message.key() {
        let key = percent_encode(key, NON_ALPHANUMERIC).to_string();
        headers.insert("offramp-key", key.parse().unwrap());
    }
    Call {
        query: None,
        method: Method::POST,
        path: "/".to_owned(),
        headers,
        body: message.value().expect("it is no tombstone").to_vec().into(),
        started: Instant::now(),
        time: SystemTime::now(),
        ended: None,
        status: None,
    }
}
