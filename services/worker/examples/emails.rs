//! A function for each message, with an interceptor, events and a clean stop.
//!
//! `cargo run --example emails [QUEUE [LISTEN]]`, and produce `{"to": "ada@example.com"}`.

use std::time::Duration;

use offramp_worker::{Config, Failure, Interceptor, Json, Message, Worker};
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

#[derive(Deserialize)]
struct Email {
    to: String,
}

async fn send(Json(email): Json<Email>, message: Message) -> Result<(), Failure> {
    if !email.to.contains('@') {
        return Err(Failure::reject(format!("{} is not an address", email.to)));
    }
    // A real mail service would take the id as its idempotency key.
    println!("sent to {} as {}", email.to, message.id());
    Ok(())
}

struct Audit;

impl Interceptor for Audit {
    fn after(&self, message: &Message, result: Result<(), &Failure>, took: Duration) {
        info!(offset = message.offset(), ok = result.is_ok(), ?took, "audit");
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    let mut arguments = std::env::args().skip(1);
    let queue = arguments.next().unwrap_or("emails".into());
    let listen = arguments.next().unwrap_or("127.0.0.1:9464".into());
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    };
    Worker::new(&Config::load()?, &queue)?
        .wrap(Audit)
        .on_event(|event| info!("{event:?}"))
        .listen(listen.parse()?)
        .run(send, stop)
        .await?;
    Ok(())
}
