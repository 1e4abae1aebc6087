//! Polling for jobs and acknowledging them, one long job at a time.
//!
//! `cargo run --example videos [QUEUE]`, and produce `{"name": "intro", "seconds": 3}`.

use std::time::Duration;

use offramp_worker::{Config, Error, Failure, Json, Message, Worker};
use serde::Deserialize;

#[derive(Deserialize)]
struct Video {
    name: String,
    seconds: u64,
}

async fn transcode(message: Message) -> Result<(), Failure> {
    let Json::<Video>(video) = message.decode()?;
    println!("transcoding {}", video.name);
    tokio::time::sleep(Duration::from_secs(video.seconds)).await;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let queue = std::env::args().nth(1).unwrap_or("videos".into());
    let mut jobs = Worker::new(&Config::load()?, &queue)?.consumer(tokio::signal::ctrl_c()).await?;
    while let Some(mut job) = jobs.next().await? {
        let result = tokio::select! {
            result = transcode(job.message().clone()) => result,
            () = job.cancelled() => continue,
        };
        let reported = match result {
            Ok(()) => job.ack().await,
            Err(failure) => job.fail(failure).await,
        };
        if let Err(refusal) = reported {
            eprintln!("{refusal}");
        }
    }
    jobs.close().await
}
