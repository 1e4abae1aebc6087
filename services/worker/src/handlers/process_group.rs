//! A handler's process with all that it starts, which never outlives the worker.

use std::io::{self, PipeReader, PipeWriter};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

/// How long the processes have between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);

/// A group of its own, so that Ctrl-C reaches only the worker, which lets the call finish.
/// Dropping it kills the group.
pub(super) struct ProcessGroup {
    pub leader: Child,
    id: Pid,
    /// Both ends of a pipe that nothing is written to. When one is closed, as it is however the
    /// worker ends, the kernel sends SIGKILL to the group on behalf of the other.
    pipe: (PipeReader, PipeWriter),
}

impl ProcessGroup {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let pipe = io::pipe()?;
        let leader = command.process_group(0).kill_on_drop(true).spawn()?;
        let id = leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let group = Self { leader, id: id.expect("it has not been waited for"), pipe };
        group.kill_on_close(true);
        Ok(group)
    }

    /// Lets whatever the leader has left in the background live on.
    pub fn release(self) {
        self.kill_on_close(false);
    }

    pub async fn terminate(mut self) {
        // These fail only if the group is gone.
        let _ = kill_process_group(self.id, Signal::TERM);
        let ended = async {
            let _ = self.leader.wait().await;
            while test_kill_process_group(self.id).is_ok() {
                sleep(POLL).await;
            }
        };
        if timeout(GRACE, ended).await.is_err() {
            let _ = kill_process_group(self.id, Signal::KILL);
            let _ = self.leader.wait().await;
        }
    }

    /// Only Linux lets a process choose the signal for a pipe's events.
    #[allow(unsafe_code)]
    fn kill_on_close(&self, on: bool) {
        use std::os::fd::AsRawFd;
        const F_SETSIG: libc::c_int = 10;
        if !cfg!(target_os = "linux") {
            return;
        }
        for end in [self.pipe.0.as_raw_fd(), self.pipe.1.as_raw_fd()] {
            // SAFETY: the descriptor is open, and these commands take plain numbers.
            unsafe {
                if on {
                    libc::fcntl(end, F_SETSIG, libc::SIGKILL);
                    libc::fcntl(end, libc::F_SETOWN, -self.id.as_raw_nonzero().get());
                }
                libc::fcntl(end, libc::F_SETFL, if on { libc::O_ASYNC } else { 0 });
            }
        }
    }
}
