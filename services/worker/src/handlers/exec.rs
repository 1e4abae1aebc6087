//! `exec`: a process for each message.

use std::io::{self, ErrorKind};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use offramp_config::Error;
use offramp_core::Outcome;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use super::program::{Program, pass_on, terminate};
use super::tail::Tail;
use crate::engine::Handler;
use crate::message::Message;

/// The statuses of sysexits.h for bad data and for a temporary failure.
const REJECT: i32 = 65;
const BUSY: i32 = 75;
/// How long standard error is read after the exit, in case a background process keeps it open.
const LAST_WORDS: Duration = Duration::from_millis(100);

pub(super) struct Exec {
    program: Program,
    /// The running process, and its id, which is that of its group.
    child: Option<(Child, Option<u32>)>,
}

impl Exec {
    pub fn new(settings: &offramp_config::Exec) -> Result<Self, Error> {
        Ok(Self { program: Program::new(&settings.command)?, child: None })
    }

    pub fn another(&self) -> Self {
        Self { program: self.program.clone(), child: None }
    }

    async fn run(&mut self, message: &Message, tail: &mut Tail) -> io::Result<ExitStatus> {
        let child = self.command(message).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let group = child.id();
        let (child, _) = self.child.insert((child, group));
        let (Some(mut stdin), Some(stderr)) = (child.stdin.take(), child.stderr.take()) else {
            unreachable!("both are piped")
        };
        let feeding = async move {
            // A process need not read its input.
            let _ = stdin.write_all(message.record().value.unwrap_or_default()).await;
        };
        let passing = pass_on(stderr, |bytes| tail.push(bytes));
        let mut piping = std::pin::pin!(async { tokio::join!(feeding, passing) });
        let status = tokio::select! {
            _ = &mut piping => child.wait().await,
            status = child.wait() => {
                let _ = tokio::time::timeout(LAST_WORDS, piping).await;
                status
            }
        };
        self.child = None;
        status
    }

    fn command(&self, message: &Message) -> Command {
        let (record, mut command) = (message.record(), self.program.command());
        command.env("MESSAGE_ID", message.id()).env("MESSAGE_TOPIC", message.topic());
        command.env("MESSAGE_PARTITION", message.partition().to_string());
        command.env("MESSAGE_OFFSET", message.offset().to_string());
        command.env("MESSAGE_ATTEMPT", message.attempt().to_string());
        command.env("MESSAGE_PRIORITY", message.priority());
        let text = record
            .key
            .and_then(|key| str::from_utf8(key).ok())
            .filter(|key| !key.contains(char::is_control));
        let optional = [
            ("MESSAGE_KEY", text.map(str::to_owned)),
            (
                "MESSAGE_KEY_BASE64",
                record.key.filter(|_| text.is_none()).map(|key| BASE64_STANDARD.encode(key)),
            ),
            ("MESSAGE_TOMBSTONE", record.value.is_none().then(|| "true".to_owned())),
            ("TRACEPARENT", message.traceparent()),
        ];
        for (name, value) in optional {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}

impl Handler for Exec {
    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        for message in messages {
            let mut tail = Tail::default();
            outcomes.push(match self.run(message, &mut tail).await {
                Ok(status) if status.success() => Outcome::Done,
                Ok(status) => {
                    let error = tail.explain(
                        status
                            .code()
                            .map_or(status.to_string(), |code| format!("exit status {code}")),
                    );
                    match status.code() {
                        Some(REJECT) => Outcome::Reject { error },
                        Some(BUSY) => Outcome::Busy { after: None, error },
                        _ => Outcome::Retry { after: None, error },
                    }
                }
                Err(error) if error.kind() == ErrorKind::ArgumentListTooLong => Outcome::Reject {
                    error: "the key is too long for an environment variable".to_owned(),
                },
                Err(error) => Outcome::Busy {
                    after: None,
                    error: format!("cannot start the command: {error}"),
                },
            });
        }
    }

    async fn abandon(&mut self) {
        if let Some((child, group)) = self.child.take() {
            terminate(child, group).await;
        }
    }
}
