//! Pausing, resuming and seeking from a program.
//!
//! `cargo run --example control QUEUE pause|resume|earliest|latest|OFFSET [TOPIC [PARTITION]]`

use anyhow::Context;
use offramp_worker::{Config, Control, SeekTo};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (queue, action) =
        arguments.next().zip(arguments.next()).context("give QUEUE and ACTION")?;
    let mut control = Control::new(&Config::load()?, &queue)?;
    if let Some(topic) = arguments.next() {
        control = control.topic(topic);
    }
    if let Some(partition) = arguments.next() {
        control = control.partition(partition.parse()?);
    }
    match action.as_str() {
        "pause" => control.pause().await?,
        "resume" => control.resume().await?,
        "earliest" => control.seek(SeekTo::Earliest).await?,
        "latest" => control.seek(SeekTo::Latest).await?,
        offset => control.seek(SeekTo::Offset(offset.parse().context("no such action")?)).await?,
    }
    Ok(())
}
