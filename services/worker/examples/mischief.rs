//! A handler that misbehaves on request, to watch what the queue makes of it.
//!
//! `cargo run --example mischief QUEUE run|batches|consumer` prints each message as a line of JSON,
//! and then does what its value says:
//!
//! | Value | The handler |
//! |---|---|
//! | `fail`, `reject`, `panic` | does that |
//! | `later` | asks for a retry after an hour |
//! | `hog` | blocks its thread until the file `release` exists |
//! | `wait` | waits for that file without blocking |
//! | `drop` | drops the job, as a consumer |
//! | `forbidden` | never sees it: an interceptor rejects it |

use std::path::Path;
use std::time::Duration;

use offramp_worker::{Config, Event, Failure, Interceptor, Job, Message, Worker};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

const GLANCE: Duration = Duration::from_millis(20);

async fn obey(message: Message, value: Option<Vec<u8>>) -> Result<(), Failure> {
    let (offset, attempt, key) = (message.offset(), message.attempt(), message.key());
    let headers = Vec::from_iter(message.headers());
    let seen = json!({"offset": offset, "attempt": attempt, "key": key, "value": value, "headers": headers});
    println!("{seen}");
    let is_released = || Path::new("release").exists();
    match value.as_deref().unwrap_or_default() {
        b"fail" => return Err("told to fail".into()),
        b"reject" => return Err(Failure::reject("told to reject")),
        b"later" => return Err(Failure::retry("told to").after(Duration::from_secs(3600))),
        b"panic" => panic!("told to panic"),
        b"hog" => {
            while !is_released() {
                std::thread::sleep(GLANCE);
            }
        }
        b"wait" => {
            while !is_released() {
                tokio::time::sleep(GLANCE).await;
            }
        }
        _ => {}
    }
    Ok(())
}

async fn obey_each(batch: Vec<(Message, Option<Vec<u8>>)>) -> Vec<Result<(), Failure>> {
    let mut results = Vec::new();
    for (message, value) in batch {
        results.push(obey(message, value).await);
    }
    results
}

async fn obey_job(job: Job) {
    let message = job.message().clone();
    let reported =
        match (obey(message.clone(), message.value().map(Vec::from)).await, message.value()) {
            (_, Some(b"drop")) => return,
            (Ok(()), Some(b"hog" | b"wait")) => job.ack().await,
            (Ok(()), _) => return job.ack_nowait(),
            (Err(failure), _) => job.fail(failure).await,
        };
    eprintln!("reported {}: {reported:?}", message.offset());
}

struct Audit;

impl Interceptor for Audit {
    fn after(&self, message: &Message, result: Result<(), &Failure>, _: Duration) {
        eprintln!("audit {}: {}", message.offset(), result.is_ok());
    }
}

struct Guard;

impl Interceptor for Guard {
    fn before(&self, message: &Message) -> Result<(), Failure> {
        match message.value() {
            Some(b"forbidden") => Err(Failure::reject("not allowed")),
            _ => Ok(()),
        }
    }

    fn after(&self, message: &Message, result: Result<(), &Failure>, _: Duration) {
        eprintln!("after {}: {:?}", message.offset(), result.map_err(Failure::to_string));
    }
}

// With a single thread, the `hog` message blocks everything else in the program.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [queue, way] = &arguments[..] else { anyhow::bail!("give QUEUE and run|batches|consumer") };
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async move { terminate.recv().await };
    let worker = Worker::new(&Config::load()?, queue)?.wrap(Audit).wrap(Guard).on_event(|event| {
        if let Event::Refused { message, .. } = event {
            eprintln!("refused {}", message.offset());
        }
    });
    match way.as_str() {
        "run" => worker.run(obey, stop).await?,
        "batches" => worker.run_batches(10, obey_each, stop).await?,
        "consumer" => {
            let mut jobs = worker.consumer(stop).await?;
            while let Some(job) = jobs.next().await? {
                tokio::spawn(obey_job(job));
            }
            jobs.close().await?;
        }
        other => anyhow::bail!("{other} is not run, batches or consumer"),
    }
    Ok(())
}
