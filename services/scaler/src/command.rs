//! The scaler with `type = "command"`, which applies each replica count by running a program that
//! the operator has configured, such as `kubectl scale`.

use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Error, Secret, format_duration};
use offramp_runtime::{BoundChild, CancellationToken, Service, is_installed};
use tokio::process::Command;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

/// How long the command may run. This leaves time to pull a container image.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);
const KILL_GRACE: Duration = Duration::from_secs(2);
/// The command is repeated this often even if the count is unchanged, because someone else may have
/// overwritten it, for example by applying a manifest.
const REPEAT_INTERVAL: Duration = Duration::from_secs(60);
const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// A program and its arguments, with placeholders. They never pass through a shell, and an event
/// supplies only a number, so it cannot inject any text.
#[derive(Clone)]
pub(crate) struct CommandTemplate(Arc<[String]>);

impl CommandTemplate {
    pub fn new(command: &[Secret]) -> Result<Self, Error> {
        let argv: Arc<[String]> = command.iter().map(Secret::expose).collect::<Result<_, _>>()?;
        let name = &argv[0];
        if !is_installed(name) && (name.contains(' ') || !name.contains('{')) {
            return Err(command[0].error(format_args!(
                "there is no program {}; give its path, and each argument apart, since no shell \
                 reads the command",
                command[0]
            )));
        }
        Ok(Self(argv))
    }

    /// Runs the command whenever the count changes, and repeats it periodically. It does nothing
    /// before the first event, so that a scaler that restarts leaves a large fleet as it is.
    pub async fn apply(
        self,
        queue: String,
        service: Service,
        mut counts: watch::Receiver<Option<u32>>,
        command_lock: Arc<Mutex<()>>,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let (mut applied, mut backoff, mut last_run) = (None, INITIAL_BACKOFF, Instant::now());
        while let Some(Ok(())) = stop.run_until_cancelled(counts.changed()).await {
            if *counts.borrow() == applied && last_run.elapsed() < REPEAT_INTERVAL {
                continue;
            }
            let Some(lock_guard) = stop.run_until_cancelled(command_lock.lock()).await else {
                break;
            };
            let Some(count) = *counts.borrow_and_update() else { continue };
            let result = self.run(&queue, service, count, &stop).await;
            drop(lock_guard);
            // A failed command may have done part of its work, so the applied count is then
            // unknown.
            (applied, last_run) = (result.is_ok().then_some(count), Instant::now());
            match result {
                Ok(()) => backoff = INITIAL_BACKOFF,
                Err(problem) => {
                    warn!("scaler.command for {count} {service}s {problem}; it will run again");
                    stop.run_until_cancelled(sleep(backoff)).await;
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                }
            }
        }
        Ok(())
    }

    async fn run(
        &self,
        queue: &str,
        service: Service,
        count: u32,
        stop: &CancellationToken,
    ) -> Result<(), String> {
        let mut argv = self.0.iter().map(|word| {
            let word = word.replace("{queue}", queue).replace("{service}", service.name());
            word.replace("{desired}", &count.to_string())
        });
        let mut command = Command::new(argv.next().unwrap_or_default());
        let mut child = BoundChild::spawn(command.args(argv))
            .map_err(|error| format!("does not start: {error}"))?;
        match stop.run_until_cancelled(timeout(COMMAND_TIMEOUT, child.wait())).await {
            Some(Ok(Ok(status))) if status.success() => Ok(()),
            Some(Ok(Ok(status))) => Err(format!("failed with {status}")),
            Some(Ok(Err(error))) => Err(format!("was lost: {error}")),
            Some(Err(_)) => {
                child.stop(KILL_GRACE).await;
                Err(format!("took more than {}", format_duration(COMMAND_TIMEOUT)))
            }
            None => {
                child.stop(KILL_GRACE).await;
                Ok(())
            }
        }
    }
}
