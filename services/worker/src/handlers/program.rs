//! Starting and ending a handler's processes.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Error, Secret};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, Command};

/// How long a process has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(1);

/// A program and its arguments. No shell ever sees them.
#[derive(Clone)]
pub(super) struct Program(Arc<[String]>);

impl Program {
    pub fn new(command: &[Secret]) -> Result<Self, Error> {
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
        Ok(Self(words))
    }

    /// In a process group of its own, so that Ctrl-C reaches only the worker, which lets it finish.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).process_group(0).kill_on_drop(true);
        command
    }
}

/// Copies a process's standard error to ours, and shows each piece to `keep`.
pub(super) async fn pass_on(mut stderr: ChildStderr, mut keep: impl FnMut(&[u8])) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
        keep(&buffer[..count]);
        let _ = io::stderr().write_all(&buffer[..count]);
    }
}

/// Ends a process and whatever it has started.
pub(super) async fn terminate(mut child: Child, group: Option<u32>) {
    let signal = |signal| {
        // It fails only if the group is gone.
        let _ = group
            .and_then(|id| Pid::from_raw(id.try_into().ok()?))
            .map(|id| kill_process_group(id, signal));
    };
    signal(Signal::TERM);
    let _ = tokio::time::timeout(GRACE, child.wait()).await;
    signal(Signal::KILL);
    let _ = child.wait().await;
}
