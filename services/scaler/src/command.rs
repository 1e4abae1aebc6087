//! `type = "command"`: another program does the scaling.

use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Error, Secret, format_duration};
use offramp_runtime::{BoundChild, CancellationToken, Service, is_installed};
use tokio::process::Command;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

/// Long enough for a container's image to be pulled.
const TIME_LIMIT: Duration = Duration::from_secs(300);
const GRACE: Duration = Duration::from_secs(2);
/// Someone else may have set the count since, as applying a manifest does.
const REPEAT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A program and its arguments. No shell ever sees them, and no event supplies any text.
#[derive(Clone)]
pub(crate) struct Template(Arc<[String]>);

impl Template {
    pub fn new(command: &[Secret]) -> Result<Self, Error> {
        let words: Arc<[String]> = command.iter().map(Secret::expose).collect::<Result<_, _>>()?;
        let name = &words[0];
        if !is_installed(name) && (name.contains(' ') || !name.contains('{')) {
            return Err(command[0].error(format_args!(
                "there is no program {}; give its path, and each argument apart, since no shell \
                 reads the command",
                command[0]
            )));
        }
        Ok(Self(words))
    }

    /// Runs the command at each change, and now and then. It does nothing before the first event, so that a scaler
    /// that restarts leaves a large fleet as it is.
    pub async fn apply(
        self,
        queue: String,
        service: Service,
        mut counts: watch::Receiver<Option<u32>>,
        command_lock: Arc<Mutex<()>>,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let (mut applied, mut pause, mut ran) = (None, FIRST_PAUSE, Instant::now());
        while let Some(Ok(())) = stop.run_until_cancelled(counts.changed()).await {
            if *counts.borrow() == applied && ran.elapsed() < REPEAT {
                continue;
            }
            let Some(turn) = stop.run_until_cancelled(command_lock.lock()).await else { break };
            let Some(count) = *counts.borrow_and_update() else { continue };
            let result = self.run(&queue, service, count, &stop).await;
            drop(turn);
            // A command that failed may have done part of its work.
            (applied, ran) = (result.is_ok().then_some(count), Instant::now());
            match result {
                Ok(()) => pause = FIRST_PAUSE,
                Err(problem) => {
                    warn!("scaler.command for {count} {service}s {problem}; it will run again");
                    stop.run_until_cancelled(sleep(pause)).await;
                    pause = (pause * 2).min(LONGEST_PAUSE);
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
        let mut words = self.0.iter().map(|word| {
            let word = word.replace("{queue}", queue).replace("{service}", service.name());
            word.replace("{desired}", &count.to_string())
        });
        let mut command = Command::new(words.next().unwrap_or_default());
        let mut child = BoundChild::spawn(command.args(words))
            .map_err(|error| format!("does not start: {error}"))?;
        match stop.run_until_cancelled(timeout(TIME_LIMIT, child.wait())).await {
            Some(Ok(Ok(status))) if status.success() => Ok(()),
            Some(Ok(Ok(status))) => Err(format!("failed with {status}")),
            Some(Ok(Err(error))) => Err(format!("was lost: {error}")),
            Some(Err(_)) => {
                child.stop(GRACE).await;
                Err(format!("took more than {}", format_duration(TIME_LIMIT)))
            }
            None => {
                child.stop(GRACE).await;
                Ok(())
            }
        }
    }
}
