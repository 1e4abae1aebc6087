//! The `pipe` handler, which keeps one long-lived process for each slot. It writes each message to
//! the process as a line of JSON and waits for a line with the reply. A process that ends is
//! started again.

use std::io;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::OptionFuture;
use offramp_core::Outcome;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{Instrument, info, warn};

use super::json::{self, HandlerReply};
use super::output_excerpt::OutputExcerpt;
use super::process_group::ProcessGroup;
use super::program::{HandlerCommand, forward_stderr};
use super::record_headers::RecordHeaders;
use crate::engine::SlotHandler;
use crate::message::Message;

/// The longest line that a process may write.
const LINE_LIMIT: usize = 1 << 20;
/// How much of a line that is not a reply is logged.
const LOGGED_BYTES: usize = 4096;
/// How long output is still read after the exit. Without a limit, a background process that keeps
/// the pipe open would block the slot.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a process has to exit by itself after its input is closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct PipeHandler {
    program: HandlerCommand,
    process: Option<PipeProcess>,
    line: Vec<u8>,
}

struct PipeProcess {
    group: ProcessGroup,
    stdin: ChildStdin,
    /// The tasks that read standard output and error. They run all the time, so that the process
    /// never blocks on writing a log line between messages.
    readers: JoinSet<()>,
    stdout_lines: mpsc::Receiver<StdoutLine>,
    stderr: Arc<Mutex<OutputExcerpt>>,
}

enum StdoutLine {
    Reply(HandlerReply),
    LineTooLong,
}

/// Why a process gave no reply and must be replaced.
enum ProcessFailure {
    /// The process failed before it read the message, so the message is not to blame.
    MessageUnread,
    Ended,
    LineTooLong,
}

impl PipeHandler {
    /// Starts the process at once, so that no message waits for its start-up. If that fails, the
    /// first call tries again and reports the error.
    pub fn new(program: HandlerCommand) -> Self {
        Self { process: PipeProcess::start(&program).ok(), program, line: Vec::new() }
    }

    async fn run(&mut self, message: &Message) -> Outcome {
        self.line.clear();
        self.line.shrink_to(LINE_LIMIT);
        json::write_message(message, &RecordHeaders::default(), &mut self.line);
        self.line.push(b'\n');
        let unreached = |error| Outcome::Unreached { error };
        loop {
            let is_new = self.process.is_none();
            let process = match &mut self.process {
                Some(process) => process,
                None => match PipeProcess::start(&self.program) {
                    Ok(process) => self.process.insert(process),
                    Err(error) => return unreached(format!("cannot start the command: {error}")),
                },
            };
            let failure = match process.send_and_await_reply(&message.id(), &self.line).await {
                Ok(reply) => return reply.outcome(None),
                Err(failure) => failure,
            };
            let error = process.explain(&failure).await;
            let status = process.group.leader.try_wait().ok().flatten();
            self.abort_call().await;
            match failure {
                ProcessFailure::Ended if self.program.failed_during_shutdown(status).await => {
                    return Outcome::Cancelled;
                }
                ProcessFailure::MessageUnread if is_new => return unreached(error),
                ProcessFailure::MessageUnread => info!("starting the command again: {error}"),
                ProcessFailure::Ended | ProcessFailure::LineTooLong => {
                    return Outcome::Retry { after: None, error };
                }
            }
        }
    }
}

impl SlotHandler for PipeHandler {
    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        for message in messages {
            outcomes.push(self.run(message).await);
        }
    }

    async fn abort_call(&mut self) {
        if let Some(process) = self.process.take() {
            process.group.terminate().await;
        }
    }

    async fn close(&mut self) {
        let Some(PipeProcess { mut group, stdin, mut readers, stdout_lines, .. }) =
            self.process.take()
        else {
            return;
        };
        drop((stdin, stdout_lines));
        let _ = timeout(EXIT_TIMEOUT, group.leader.wait()).await;
        group.terminate().await;
        let _ =
            timeout(OUTPUT_DRAIN_TIMEOUT, async { while readers.join_next().await.is_some() {} })
                .await;
    }
}

impl PipeProcess {
    fn start(program: &HandlerCommand) -> io::Result<Self> {
        let mut command = program.command();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut group = ProcessGroup::spawn(&mut command)?;
        let child = &mut group.leader;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(stdin), Some(stdout), Some(errors)) = pipes else {
            unreachable!("all three are piped")
        };
        let ((sender, stdout_lines), stderr, mut readers) =
            (mpsc::channel(4), Arc::<Mutex<OutputExcerpt>>::default(), JoinSet::new());
        readers.spawn(read_lines(stdout, sender).in_current_span());
        let excerpt = stderr.clone();
        readers.spawn(forward_stderr(errors, move |bytes| lock(&excerpt).push(bytes)));
        Ok(Self { group, stdin, readers, stdout_lines, stderr })
    }

    /// Writes one message's line, and waits for the reply with its id.
    async fn send_and_await_reply(
        &mut self,
        id: &str,
        line: &[u8],
    ) -> Result<HandlerReply, ProcessFailure> {
        while let Ok(output) = self.stdout_lines.try_recv() {
            match output {
                StdoutLine::Reply(reply) => warn_unexpected(&reply),
                StdoutLine::LineTooLong => return Err(ProcessFailure::MessageUnread),
            }
        }
        let (mut unwritten, mut can_write, mut exited) = (line, true, None);
        let failure = loop {
            let drain_timeout = OptionFuture::from(exited.map(sleep_until));
            tokio::select! {
                biased;
                // A reply counts only once the whole line is written, or the next message would
                // follow half of this one.
                written = self.stdin.write(unwritten), if can_write => match written {
                    Ok(count) => {
                        unwritten = &unwritten[count..];
                        can_write = !unwritten.is_empty();
                    }
                    Err(_) => break ProcessFailure::Ended,
                },
                output = self.stdout_lines.recv() => match output {
                    Some(StdoutLine::Reply(reply)) if reply.id == id && !can_write => {
                        // Forget the output about this message, so that it cannot end up in the
                        // dead letter of another.
                        *lock(&self.stderr) = OutputExcerpt::default();
                        return Ok(reply);
                    }
                    Some(StdoutLine::Reply(reply)) => warn_unexpected(&reply),
                    Some(StdoutLine::LineTooLong) => break ProcessFailure::LineTooLong,
                    None => break ProcessFailure::Ended,
                },
                _ = self.group.leader.wait(), if exited.is_none() => {
                    exited = Some(Instant::now() + OUTPUT_DRAIN_TIMEOUT);
                }
                Some(()) = drain_timeout => break ProcessFailure::Ended,
            }
        };
        // A process may exit after any reply, just as the next line is written. If all that was
        // written is still in the pipe, the process never saw this message.
        let in_pipe = rustix::io::ioctl_fionread(&self.stdin).unwrap_or(0);
        Err(if in_pipe >= (line.len() - unwritten.len()) as u64 {
            ProcessFailure::MessageUnread
        } else {
            failure
        })
    }

    async fn explain(&mut self, failure: &ProcessFailure) -> String {
        if matches!(failure, ProcessFailure::LineTooLong) {
            return format!("the process wrote a line of more than {} MiB", LINE_LIMIT >> 20);
        }
        let status = timeout(OUTPUT_DRAIN_TIMEOUT, self.group.leader.wait()).await;
        let readers = async { while self.readers.join_next().await.is_some() {} };
        let _ = timeout(OUTPUT_DRAIN_TIMEOUT, readers).await;
        let how = match status {
            Ok(Ok(status)) => format!("ended ({status})"),
            _ => "stopped talking".to_owned(),
        };
        let when = if matches!(failure, ProcessFailure::MessageUnread) {
            "read the message"
        } else {
            "replied"
        };
        lock(&self.stderr).append_to(format_args!("the process {how} before it {when}"))
    }
}

fn warn_unexpected(reply: &HandlerReply) {
    warn!(
        "ignoring a reply to {:.128}, which is not the process's message",
        reply.id.escape_debug()
    );
}

async fn read_lines(stdout: ChildStdout, sender: mpsc::Sender<StdoutLine>) {
    let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
    while let Ok(1..) = (&mut stdout).take(LINE_LIMIT as u64 + 1).read_until(b'\n', &mut line).await
    {
        if line.len() > LINE_LIMIT && !line.ends_with(b"\n") {
            let _ = sender.send(StdoutLine::LineTooLong).await;
            return;
        }
        let text = offramp_core::text::decode_lossy(&line);
        let text = text.trim_ascii();
        match HandlerReply::parse(text) {
            // During a shutdown the receiver is gone. Keep reading, to log the last lines.
            Some(reply) => drop(sender.send(StdoutLine::Reply(reply)).await),
            None if text.is_empty() => {}
            None => info!("handler: {}", &text[..text.floor_char_boundary(LOGGED_BYTES)]),
        }
        line.clear();
    }
}

fn lock(excerpt: &Mutex<OutputExcerpt>) -> MutexGuard<'_, OutputExcerpt> {
    excerpt.lock().unwrap_or_else(PoisonError::into_inner)
}
