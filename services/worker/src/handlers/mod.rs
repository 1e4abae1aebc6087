//! The built-in handlers, and the worker service that runs whichever one a queue is configured
//! with. Each is a `SlotHandler`; the engine does the claiming and reporting for all of them.

mod exec;
mod http;
mod json;
mod noop;
mod open_files;
mod output_excerpt;
mod pipe;
mod process_group;
mod program;
mod record_headers;

use std::sync::Arc;

use offramp_config::{Config, Error, Handler, Queue};
use offramp_runtime::{CancellationToken, Context};
use offramp_store::Stores;

use self::exec::ExecHandler;
pub use self::http::reach_http;
use self::http::{Endpoint, HttpHandler};
use self::noop::NoopHandler;
use self::pipe::PipeHandler;
use self::program::HandlerCommand;
use crate::engine;
use crate::postgres::StatementHandler;

/// The worker service: runs the queue's configured handler until it is stopped.
pub async fn serve(cx: Context, queue: Arc<Queue>, stores: Stores) -> anyhow::Result<()> {
    let handler = BuiltInHandler::new(&cx.config, &queue, &cx.stop)?;
    open_files::raise_limit(&queue);
    match handler {
        BuiltInHandler::Http(endpoint) => {
            engine::run(cx, queue, stores, || HttpHandler::new(endpoint.clone())).await
        }
        BuiltInHandler::Pipe(program) => {
            engine::run(cx, queue, stores, || PipeHandler::new(program.clone())).await
        }
        BuiltInHandler::Exec(program) => {
            engine::run(cx, queue, stores, || ExecHandler::new(program.clone())).await
        }
        BuiltInHandler::Postgres(sql) => sql.serve(cx, queue, stores).await,
        BuiltInHandler::Noop(noop) => engine::run(cx, queue, stores, || noop.clone()).await,
    }
}

/// Checks the settings of the queue's handler, without starting or calling it.
pub fn check(config: &Config, queue: &Queue) -> Result<(), Error> {
    BuiltInHandler::new(config, queue, &CancellationToken::new()).map(drop)
}

enum BuiltInHandler {
    Http(Arc<Endpoint>),
    Exec(HandlerCommand),
    Pipe(HandlerCommand),
    Postgres(StatementHandler),
    Noop(NoopHandler),
}

impl BuiltInHandler {
    fn new(config: &Config, queue: &Queue, stop: &CancellationToken) -> Result<Self, Error> {
        open_files::check(queue)?;
        match &queue.handler {
            Handler::Http(http) => Ok(Self::Http(Endpoint::new(queue, http, stop)?.into())),
            Handler::Exec(exec) => HandlerCommand::new(config, exec, stop).map(Self::Exec),
            Handler::Pipe(pipe) => HandlerCommand::new(config, pipe, stop).map(Self::Pipe),
            Handler::Rust => Err(Error::new(format!(
                "queues.{}.handler is in your own Rust program, so run that as its worker",
                queue.name
            ))),
            Handler::Noop(noop) => Ok(Self::Noop(NoopHandler(noop.clone()))),
            Handler::Postgres(postgres) => {
                StatementHandler::new(queue, postgres).map(Self::Postgres)
            }
        }
    }
}
