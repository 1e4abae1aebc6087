//! The built-in handlers.

mod exec;
mod http;
mod noop;
mod program;
mod tail;

use std::sync::Arc;

use offramp_config::{Error, Handler, Queue};
use offramp_core::Delivery;
use offramp_runtime::Context;

use self::exec::Exec;
use self::http::Http;
pub use self::http::reach_http;
use self::noop::Noop;
use crate::engine;

/// The worker service: runs the queue's configured handler until it is stopped.
pub async fn serve(cx: Context, queue: Arc<Queue>) -> anyhow::Result<()> {
    match BuiltIn::new(&queue)? {
        BuiltIn::Http(http) => engine::run(cx, queue, || http.clone()).await,
        BuiltIn::Exec(exec) => engine::run(cx, queue, || exec.another()).await,
        BuiltIn::Noop(noop) => engine::run(cx, queue, || noop.clone()).await,
    }
}

/// Finds what would keep the queue's handler from starting, without calling it.
pub fn check(queue: &Queue) -> Result<(), Error> {
    BuiltIn::new(queue).map(drop)
}

enum BuiltIn {
    Http(Http),
    Exec(Exec),
    Noop(Noop),
}

impl BuiltIn {
    fn new(queue: &Queue) -> Result<Self, Error> {
        let unsupported = |setting: &str| {
            Error::new(format!("queues.{}.{setting} is not supported yet", queue.name))
        };
        match &queue.handler {
            _ if queue.delivery == Delivery::ExactlyOnce => Err(unsupported("delivery")),
            Handler::Http(http) if http.batch > 1 => Err(unsupported("handler.batch")),
            Handler::Http(http) => Http::new(http).map(Self::Http),
            Handler::Exec(exec) => Exec::new(exec).map(Self::Exec),
            Handler::Noop(noop) => Ok(Self::Noop(Noop(noop.clone()))),
            Handler::Pipe(_) | Handler::Postgres(_) | Handler::Rust => {
                Err(unsupported("handler.type"))
            }
        }
    }
}
