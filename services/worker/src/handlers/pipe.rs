//! `pipe`: a long-lived process for each slot, spoken to in JSON lines.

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

use super::json::{self, Reply};
use super::process_group::ProcessGroup;
use super::program::{Program, pass_on};
use super::tail::Tail;
use crate::engine::Handler;
use crate::message::Message;

/// The longest line of a process's output, and how much of one is logged.
const LINE_LIMIT: usize = 1 << 20;
const LOGGED_BYTES: usize = 4096;
/// How long output is read after the exit, in case a background process keeps it open.
const LAST_WORDS: Duration = Duration::from_millis(250);
/// How long a process has to exit by itself after the end of its input.
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) struct Pipe {
    program: Program,
    process: Option<Process>,
    line: Vec<u8>,
}

struct Process {
    group: ProcessGroup,
    stdin: ChildStdin,
    /// Its output is read all the time, so that it never blocks on a log line between messages.
    readers: JoinSet<()>,
    heard: mpsc::Receiver<Heard>,
    stderr: Arc<Mutex<Tail>>,
}

enum Heard {
    Reply(Reply),
    TooLong,
}

/// Why a process is of no more use.
enum Broken {
    /// It ended without a look at the message, which is therefore not to blame.
    Unread,
    Ended,
    TooLong,
}

impl Pipe {
    /// Starts its process at once, so that no message waits for that. The first call reports a failure.
    pub fn new(program: Program) -> Self {
        Self { process: Process::start(&program).ok(), program, line: Vec::new() }
    }

    async fn run(&mut self, message: &Message) -> Outcome {
        self.line.clear();
        self.line.shrink_to(LINE_LIMIT);
        json::write_message(message, &mut self.line);
        self.line.push(b'\n');
        let unreached = |error| Outcome::Unreached { error };
        loop {
            let is_new = self.process.is_none();
            let process = match &mut self.process {
                Some(process) => process,
                None => match Process::start(&self.program) {
                    Ok(process) => self.process.insert(process),
                    Err(error) => return unreached(format!("cannot start the command: {error}")),
                },
            };
            let broken = match process.ask(&message.id(), &self.line).await {
                Ok(reply) => return reply.outcome(None),
                Err(broken) => broken,
            };
            let error = process.explain(&broken).await;
            let status = process.group.leader.try_wait().ok().flatten();
            self.abandon().await;
            match broken {
                Broken::Ended if self.program.ended_with_worker(status).await => {
                    return Outcome::Cancelled;
                }
                Broken::Unread if is_new => return unreached(error),
                Broken::Unread => info!("starting the command again: {error}"),
                Broken::Ended | Broken::TooLong => return Outcome::Retry { after: None, error },
            }
        }
    }
}

impl Handler for Pipe {
    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        for message in messages {
            outcomes.push(self.run(message).await);
        }
    }

    async fn abandon(&mut self) {
        if let Some(process) = self.process.take() {
            process.group.terminate().await;
        }
    }

    async fn close(&mut self) {
        let Some(Process { mut group, stdin, mut readers, heard, .. }) = self.process.take() else {
            return;
        };
        drop((stdin, heard));
        let _ = timeout(FAREWELL, group.leader.wait()).await;
        group.terminate().await;
        let _ = timeout(LAST_WORDS, async { while readers.join_next().await.is_some() {} }).await;
    }
}

impl Process {
    fn start(program: &Program) -> io::Result<Self> {
        let mut command = program.command();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut group = ProcessGroup::spawn(&mut command)?;
        let child = &mut group.leader;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(stdin), Some(stdout), Some(errors)) = pipes else {
            unreachable!("all three are piped")
        };
        let ((sender, heard), stderr, mut readers) =
            (mpsc::channel(4), Arc::<Mutex<Tail>>::default(), JoinSet::new());
        readers.spawn(read_lines(stdout, sender).in_current_span());
        let tail = stderr.clone();
        readers.spawn(pass_on(errors, move |bytes| lock(&tail).push(bytes)));
        Ok(Self { group, stdin, readers, heard, stderr })
    }

    async fn ask(&mut self, id: &str, line: &[u8]) -> Result<Reply, Broken> {
        while let Ok(heard) = self.heard.try_recv() {
            match heard {
                Heard::Reply(reply) => ignore(&reply),
                Heard::TooLong => return Err(Broken::Unread),
            }
        }
        let (mut unwritten, mut can_write, mut exited) = (line, true, None);
        let broken = loop {
            let silence = OptionFuture::from(exited.map(sleep_until));
            tokio::select! {
                biased;
                // A reply counts only after the whole line, or the next message would follow half of one.
                written = self.stdin.write(unwritten), if can_write => match written {
                    Ok(count) => {
                        unwritten = &unwritten[count..];
                        can_write = !unwritten.is_empty();
                    }
                    Err(_) => break Broken::Ended,
                },
                heard = self.heard.recv() => match heard {
                    Some(Heard::Reply(reply)) if reply.id == id && !can_write => {
                        // What it said about this message must not end up in another's dead letter.
                        *lock(&self.stderr) = Tail::default();
                        return Ok(reply);
                    }
                    Some(Heard::Reply(reply)) => ignore(&reply),
                    Some(Heard::TooLong) => break Broken::TooLong,
                    None => break Broken::Ended,
                },
                _ = self.group.leader.wait(), if exited.is_none() => {
                    exited = Some(Instant::now() + LAST_WORDS);
                }
                Some(()) = silence => break Broken::Ended,
            }
        };
        // A process may exit after any reply, and the next line may have been on its way.
        let in_pipe = rustix::io::ioctl_fionread(&self.stdin).unwrap_or(0);
        Err(if in_pipe >= (line.len() - unwritten.len()) as u64 { Broken::Unread } else { broken })
    }

    async fn explain(&mut self, broken: &Broken) -> String {
        if matches!(broken, Broken::TooLong) {
            return format!("the process wrote a line of more than {} MiB", LINE_LIMIT >> 20);
        }
        let status = timeout(LAST_WORDS, self.group.leader.wait()).await;
        let readers = async { while self.readers.join_next().await.is_some() {} };
        let _ = timeout(LAST_WORDS, readers).await;
        let how = match status {
            Ok(Ok(status)) => format!("ended ({status})"),
            _ => "stopped talking".to_owned(),
        };
        let when = if matches!(broken, Broken::Unread) { "read the message" } else { "replied" };
        lock(&self.stderr).explain(format_args!("the process {how} before it {when}"))
    }
}

fn ignore(reply: &Reply) {
    warn!(
        "ignoring a reply to {:.128}, which is not the process's message",
        reply.id.escape_debug()
    );
}

async fn read_lines(stdout: ChildStdout, sender: mpsc::Sender<Heard>) {
    let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
    while let Ok(1..) = (&mut stdout).take(LINE_LIMIT as u64 + 1).read_until(b'\n', &mut line).await
    {
        if line.len() > LINE_LIMIT && !line.ends_with(b"\n") {
            let _ = sender.send(Heard::TooLong).await;
            return;
        }
        let text = offramp_core::text::decode_lossy(&line);
        let text = text.trim_ascii();
        match Reply::parse(text) {
            // Nobody listens during a shutdown, but the process's last lines are still logged.
            Some(reply) => drop(sender.send(Heard::Reply(reply)).await),
            None if text.is_empty() => {}
            None => info!("handler: {}", &text[..text.floor_char_boundary(LOGGED_BYTES)]),
        }
        line.clear();
    }
}

fn lock(tail: &Mutex<Tail>) -> MutexGuard<'_, Tail> {
    tail.lock().unwrap_or_else(PoisonError::into_inner)
}
