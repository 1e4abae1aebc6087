//! A handler's process with all that it starts, which never outlives the worker.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_setfl};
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
        let ends = [pipe.0.as_raw_fd(), pipe.1.as_raw_fd()];
        // In the child, so that there is no moment at which it runs and would outlive the worker.
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(move || kill_group_on_close(ends));
        }
        let leader = command.process_group(0).kill_on_drop(true).spawn()?;
        let id = leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self { leader, id: id.expect("it has not been waited for"), pipe })
    }

    /// Lets whatever the leader has left in the background live on.
    pub fn release(self) {
        // This takes `O_ASYNC` away, and cannot fail on a pipe.
        let _ = fcntl_setfl(&self.pipe.0, OFlags::empty());
        let _ = fcntl_setfl(&self.pipe.1, OFlags::empty());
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
}

/// Has the kernel kill the calling process's group when the other end of one of these is closed.
/// Only Linux lets a process choose the signal for that.
#[allow(unsafe_code)]
fn kill_group_on_close(ends: [RawFd; 2]) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    let group = -rustix::process::getpid().as_raw_nonzero().get();
    let steps =
        [(F_SETSIG, libc::SIGKILL), (libc::F_SETOWN, group), (libc::F_SETFL, libc::O_ASYNC)];
    for end in ends.into_iter().filter(|_| cfg!(target_os = "linux")) {
        for (command, value) in steps {
            // SAFETY: these commands take a plain number.
            if unsafe { libc::fcntl(end, command, value) } == -1 {
                return Err(io::Error::last_os_error());
            }
        }
    }
    Ok(())
}
