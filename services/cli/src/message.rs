//! `offramp message`: shows, retries or dead-letters a single message, through `offramp-admin`.

use offramp_admin::{MessageAddress, MessageLocation};
use offramp_core::Action;
use offramp_protocol::{Record, instant};

use crate::output;
use crate::target::ConfigArgs;

/// How much of a key, header or value is shown.
const SHOWN_BYTES: usize = 2048;

/// Look at one message, run it now, or give up on it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  offramp message show emails emails/0/42")]
pub struct Args {
    #[command(subcommand)]
    command: MessageCommand,
    #[command(flatten)]
    target: ConfigArgs,
}

#[derive(clap::Subcommand)]
enum MessageCommand {
    /// Show a message's state, and what it is waiting for
    #[command(after_help = "Example:\n  offramp message show emails emails/0/42")]
    Show(MessageArgs),
    /// Run a message now that is delayed, waiting for a retry, or held after failing for good
    #[command(after_help = "Example:\n  offramp message retry emails emails/0/42")]
    Retry(MessageArgs),
    /// Make a message a dead letter, so that later messages with its key can run
    #[command(after_help = "Example:\n  offramp message dead-letter emails emails/0/42")]
    DeadLetter(MessageArgs),
}

#[derive(clap::Args)]
struct MessageArgs {
    queue: String,
    #[arg(value_name = "TOPIC/PARTITION/OFFSET")]
    address: MessageAddress,
    /// For a queue without a file, the --group that you gave to `offramp run`
    #[arg(long)]
    group: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (MessageArgs { queue, address, group }, action) = match args.command {
        MessageCommand::Show(message) => (message, None),
        MessageCommand::Retry(message) => (message, Some(Action::Retry)),
        MessageCommand::DeadLetter(message) => (message, Some(Action::DeadLetter)),
    };
    let (_, admin) = args.target.open(&queue, group.as_deref())?;
    let Some(action) = action else { return show(&address, &admin.locate(&address).await?) };
    let when =
        if admin.act_on(&address, action).await? { "now" } else { "once a prioritizer runs" };
    match action {
        Action::Retry => output::line(format_args!("{address} is tried again {when}")),
        Action::DeadLetter => {
            output::line(format_args!("{address} goes to {} {when}", admin.queue.dead_letter))
        }
    }
}

fn show(address: &MessageAddress, located: &MessageLocation) -> anyhow::Result<()> {
    output::line(format_args!("{address}: {}", output::printable(&located.words)))?;
    let row = |name: &str, value: &dyn std::fmt::Display| {
        output::line(format_args!("  {name:<9} {value}"))
    };
    if let Some(message) = &located.details {
        row("priority", &message.priority)?;
        row("attempts", &message.history.attempts)?;
        row(
            if message.staged.is_some() { "staged" } else { "set aside" },
            &instant(message.staged_at),
        )?;
    }
    if let Some(record) = located.payload.as_deref().and_then(|payload| Record::read(payload).ok())
    {
        row("key", &excerpt(record.key))?;
        for (name, value) in record.headers {
            row("header", &format_args!("{}: {}", excerpt(Some(name)), excerpt(value)))?;
        }
        row("value", &excerpt(record.value))?;
    }
    Ok(())
}

fn excerpt(bytes: Option<&[u8]>) -> String {
    let Some(bytes) = bytes else { return "(null)".to_owned() };
    // Text is cut between characters, or it would be invalid UTF-8 and be shown as binary.
    let end = str::from_utf8(bytes)
        .map_or(bytes.len().min(SHOWN_BYTES), |text| text.floor_char_boundary(SHOWN_BYTES));
    let (shown, rest) = bytes.split_at(end);
    let text =
        str::from_utf8(shown).map_or_else(|_| shown.escape_ascii().to_string(), output::printable);
    if rest.is_empty() { text } else { format!("{text}… and {} more bytes", rest.len()) }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::{Cli, CliCommand};

    #[test]
    fn a_queue_without_a_file_is_found_by_its_group() {
        let cli =
            Cli::try_parse_from("offramp message retry t t/0/1 --group g".split(' ')).unwrap();
        let CliCommand::Message(Args { command: MessageCommand::Retry(message), .. }) = cli.command
        else {
            panic!()
        };
        assert_eq!(message.group.as_deref(), Some("g"));
    }

    #[test]
    fn long_text_is_cut_between_characters_and_binary_is_escaped() {
        let long = excerpt(Some("€".repeat(1000).as_bytes()));
        assert_eq!(long, "€".repeat(682) + "… and 954 more bytes");
        assert_eq!(excerpt(Some(b"a\xff")), r"a\xff");
    }
}
