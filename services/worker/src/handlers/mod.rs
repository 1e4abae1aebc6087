//! The built-in handlers.

mod exec;
mod http;
mod json;
mod noop;
mod open_files;
mod pipe;
mod process_group;
mod program;
mod tail;

use std::sync::Arc;

use offramp_config::{Config, Error, Handler, Queue};
use offramp_runtime::{CancellationToken, Context};
use offramp_store::Stores;

use self::exec::Exec;
pub use self::http::reach_http;
use self::http::{Endpoint, Http};
use self::noop::Noop;
use self::pipe::Pipe;
use self::program::Program;
use crate::engine;
use crate::postgres::Sql;

/// The worker service: runs the queue's configured handler until it is stopped.
pub async fn serve(cx: Context, queue: Arc<Queue>, stores: Stores) -> anyhow::Result<()> {
    let handler = BuiltIn::new(&cx.config, &queue, &cx.stop)?;
    open_files::raise_limit(&queue);
    match handler {
        BuiltIn::Http(endpoint) => {
            engine::run(cx, queue, stores, || Http::new(endpoint.clone())).await
        }
        BuiltIn::Pipe(program) => {
            engine::run(cx, queue, stores, || Pipe::new(program.clone())).await
        }
        BuiltIn::Exec(program) => {
            engine::run(cx, queue, stores, || Exec::new(program.clone())).await
        }
        BuiltIn::Postgres(sql) => sql.serve(cx, queue, stores).await,
        BuiltIn::Noop(noop) => engine::run(cx, queue, stores, || noop.clone()).await,
    }
}

/// Finds what would keep the queue's handler from starting, without calling it.
pub fn check(config: &Config, queue: &Queue) -> Result<(), Error> {
    BuiltIn::new(config, queue, &CancellationToken::new()).map(drop)
}

enum BuiltIn {
    Http(Arc<Endpoint>),
    Exec(Program),
    Pipe(Program),
    Postgres(Sql),
    Noop(Noop),
}

impl BuiltIn {
    fn new(config: &Config, queue: &Queue, stop: &CancellationToken) -> Result<Self, Error> {
        open_files::check(queue)?;
        match &queue.handler {
            Handler::Http(http) => Ok(Self::Http(Endpoint::new(queue, http, stop)?.into())),
            Handler::Exec(exec) => Program::new(config, exec, stop).map(Self::Exec),
            Handler::Pipe(pipe) => Program::new(config, pipe, stop).map(Self::Pipe),
            Handler::Rust => Err(Error::new(format!(
                "queues.{}.handler is in your own Rust program, so run that as its worker",
                queue.name
            ))),
            Handler::Noop(noop) => Ok(Self::Noop(Noop(noop.clone()))),
            Handler::Postgres(postgres) => Sql::new(queue, postgres).map(Self::Postgres),
        }
    }
}
