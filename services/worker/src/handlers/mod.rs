//! The built-in handlers.

mod exec;
mod http;
mod json;
mod noop;
mod pipe;
mod program;
mod tail;

use std::sync::Arc;

use offramp_config::{Error, Handler, Queue};
use offramp_runtime::Context;

use self::exec::Exec;
pub use self::http::reach_http;
use self::http::{Batches, Http};
use self::noop::Noop;
use self::pipe::Pipe;
use crate::engine;
use crate::postgres::Sql;

/// The worker service: runs the queue's configured handler until it is stopped.
pub async fn serve(cx: Context, queue: Arc<Queue>) -> anyhow::Result<()> {
    match BuiltIn::new(&queue)? {
        BuiltIn::Http(http) => engine::run(cx, queue, || http.clone()).await,
        BuiltIn::Batches(batches) => engine::run(cx, queue, || batches.clone()).await,
        BuiltIn::Pipe(pipe) => engine::run(cx, queue, || pipe.another()).await,
        BuiltIn::Exec(exec) => engine::run(cx, queue, || exec.another()).await,
        BuiltIn::Postgres(sql) => sql.serve(cx, queue).await,
        BuiltIn::Noop(noop) => engine::run(cx, queue, || noop.clone()).await,
    }
}

/// Finds what would keep the queue's handler from starting, without calling it.
pub fn check(queue: &Queue) -> Result<(), Error> {
    BuiltIn::new(queue).map(drop)
}

enum BuiltIn {
    Http(Http),
    Batches(Batches),
    Exec(Exec),
    Pipe(Box<Pipe>),
    Postgres(Sql),
    Noop(Noop),
}

impl BuiltIn {
    fn new(queue: &Queue) -> Result<Self, Error> {
        match &queue.handler {
            Handler::Http(http) if http.batch > 1 => {
                Ok(Self::Batches(Batches { http: Http::new(http)?, size: http.batch }))
            }
            Handler::Http(http) => Http::new(http).map(Self::Http),
            Handler::Exec(exec) => Exec::new(exec).map(Self::Exec),
            Handler::Pipe(pipe) => Ok(Self::Pipe(Pipe::new(pipe)?.into())),
            Handler::Rust => Err(Error::new(format!(
                "queues.{}.handler is in your own Rust program, so run that as its worker",
                queue.name
            ))),
            Handler::Noop(noop) => Ok(Self::Noop(Noop(noop.clone()))),
            Handler::Postgres(postgres) => Sql::new(queue, postgres).map(Self::Postgres),
        }
    }
}
