//! A handler's command, and the environment that it gets.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Config, Error, Secret};
use offramp_runtime::{CancellationToken, Stderr};
use tokio::io::AsyncReadExt;
use tokio::process::{ChildStderr, Command};
use tokio::time::timeout;

/// A supervisor may signal a handler just before the worker. So after a failure the worker waits
/// this long for its own signal; the longer time is for a process that evidently had one.
const SIGNAL_DELAY: Duration = Duration::from_millis(25);
const SIGNAL_DELAY_IF_SIGNALLED: Duration = Duration::from_millis(500);

/// A program and its arguments. No shell ever sees them.
#[derive(Clone)]
pub(super) struct Program {
    words: Arc<[String]>,
    /// The variables to set, or with `None` to keep from it.
    variables: Arc<[(String, Option<String>)]>,
    stop: CancellationToken,
}

impl Program {
    pub fn new(
        config: &Config,
        settings: &offramp_config::Program,
        stop: &CancellationToken,
    ) -> Result<Self, Error> {
        let command = &settings.command;
        let words: Arc<[String]> = command.iter().map(Secret::expose).collect::<Result<_, _>>()?;
        let name = &words[0];
        if !offramp_runtime::is_installed(name) {
            let hint = match name.contains(' ') {
                true => "no shell reads the command, so give each argument apart",
                false => "install it, or give its path",
            };
            return Err(
                command[0].error(format_args!("there is no program {}; {hint}", command[0]))
            );
        }
        let secrets = config.secret_variables.iter().map(|name| Ok((name.clone(), None)));
        let own =
            settings.env.iter().map(|(name, value)| Ok((name.clone(), Some(value.expose()?))));
        let variables = secrets.chain(own).collect::<Result<_, Error>>()?;
        Ok(Self { words, variables, stop: stop.clone() })
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        for (name, value) in &*self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    /// Whether a process has failed as the worker is being stopped, which is not its message's fault.
    pub async fn ended_with_worker(&self, status: Option<ExitStatus>) -> bool {
        // A shell reports its child's signal as 128 plus the number.
        let signal = status.and_then(|status| status.signal().or(status.code().map(|n| n - 128)));
        let delay = match signal {
            Some(libc::SIGTERM | libc::SIGINT) => SIGNAL_DELAY_IF_SIGNALLED,
            _ => SIGNAL_DELAY,
        };
        timeout(delay, self.stop.cancelled()).await.is_ok()
    }
}

/// Copies a process's standard error to ours, and shows each piece to `keep`.
pub(super) async fn pass_on(mut stderr: ChildStderr, mut keep: impl FnMut(&[u8])) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
        keep(&buffer[..count]);
        let _ = Stderr.write_all(&buffer[..count]);
    }
}
