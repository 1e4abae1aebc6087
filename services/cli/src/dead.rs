//! `offramp dead`: lists and redrives dead letters. This file has the flags and the output, and
//! `offramp-admin` does the work.

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use offramp_admin::{
    DeadLetter, LetterCursor, LetterFilter, LetterPage, Redrive, Superseded, count,
};
use offramp_core::Reason;

use crate::progress::ProgressDisplay;
use crate::target::QueueArgs;
use crate::{output, time_flag};

/// How many letters a list for people shows, and how much of each error.
const PAGE: usize = 50;
const ERROR_CHARS: usize = 160;
const REASONS: [Reason; 5] =
    [Reason::Rejected, Reason::Exhausted, Reason::Crashed, Reason::Invalid, Reason::Unknown];

/// List dead letters, or run them again
#[derive(clap::Args)]
#[command(after_help = "Examples:
  offramp dead list emails --since 2h
  offramp dead redrive emails --error \"mailbox full\" --dry-run")]
pub struct Args {
    #[command(subcommand)]
    command: DeadCommand,
}

#[derive(clap::Subcommand)]
enum DeadCommand {
    /// Show dead letters, the newest first
    #[command(after_help = "Example:\n  offramp dead list emails --since 2h --reason rejected")]
    List {
        #[command(flatten)]
        filter_args: FilterArgs,
        /// Show at most this many [default: 50; no limit with --all or --json]
        #[arg(long, value_name = "N", conflicts_with = "all")]
        limit: Option<usize>,
        /// Show the next page, from the place that an earlier list printed
        #[arg(long, value_name = "PLACE")]
        after: Option<LetterCursor>,
    },
    /// Run dead letters again, except those that were already redriven
    #[command(group = clap::ArgGroup::new("filter").required(true).multiple(true)
        .args(["since", "until", "reason", "error", "id", "all"]))]
    #[command(
        after_help = "Example:\n  offramp dead redrive emails --error \"mailbox full\" --dry-run"
    )]
    Redrive {
        #[command(flatten)]
        filter_args: FilterArgs,
        /// Also run those whose key has a newer message; this may overwrite newer data
        #[arg(long)]
        include_superseded: bool,
        /// Count what would run, but run nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(clap::Args)]
struct FilterArgs {
    #[command(flatten)]
    queue: QueueArgs,
    /// Only those that failed at or after this time: RFC 3339, a UTC date, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = time_flag::parse)]
    since: Option<Timestamp>,
    /// Only those that failed before this time
    #[arg(long, value_name = "TIME", value_parser = time_flag::parse)]
    until: Option<Timestamp>,
    /// Only those with this reason
    #[arg(long, ignore_case = true, value_parser = reasons())]
    reason: Option<Reason>,
    /// Only those whose error contains this text, in any letter case
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// Only those with this message id; may be repeated
    #[arg(long, value_delimiter = ',')]
    id: Vec<String>,
    /// All dead letters, or all that match the other filters
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn reasons() -> impl TypedValueParser<Value = Reason> {
    PossibleValuesParser::new(REASONS.map(Reason::name)).try_map(|text| {
        let named = |reason: &Reason| reason.name().eq_ignore_ascii_case(&text);
        REASONS.into_iter().find(named).ok_or("not a reason")
    })
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (DeadCommand::List { filter_args, .. } | DeadCommand::Redrive { filter_args, .. }) =
        &args.command;
    let FilterArgs { queue, since, until, reason, error, id, all, json } = filter_args;
    let (error, ids) = (error.clone(), id.clone());
    let filter = LetterFilter { since: *since, until: *until, reason: *reason, error, ids };
    let ((_, admin), display) = (queue.open()?, ProgressDisplay::new());
    let report = move |progress| display.show(progress);
    match args.command {
        DeadCommand::List { limit, after, .. } => {
            let limit = limit.unwrap_or(if *all || *json { usize::MAX } else { PAGE });
            let page = admin.dead_letters(&filter, after, limit, &report).await?;
            drop(report);
            if *json { output::line(serde_json::to_string(&page)?) } else { list(&page) }
        }
        DeadCommand::Redrive { include_superseded, dry_run, .. } => {
            let redrive = admin.redrive(&filter, include_superseded, dry_run, &report).await?;
            drop(report);
            if *json {
                output::line(serde_json::to_string(&redrive)?)
            } else {
                print_summary(&redrive)
            }?;
            anyhow::ensure!(
                redrive.superseded.is_empty(),
                "{} left out, as a later message of the same key has overtaken each; to run them \
                 anyway, add --include-superseded or name them with --id",
                output::counted(redrive.superseded.len(), "superseded letter")
            );
            Ok(())
        }
    }
}

fn list(page: &LetterPage) -> anyhow::Result<()> {
    for letter in &page.letters {
        let DeadLetter { failed_at, topic, partition, offset, id, reason, attempts, .. } = letter;
        let suffix = if letter.redriven { "  (redriven)" } else { "" };
        let mut error: String = letter.error.chars().take(ERROR_CHARS).collect();
        error.extend((error.len() < letter.error.len()).then_some('…'));
        output::line(output::printable(&format!(
            "{failed_at:.0}  {topic}/{partition}/{offset}  {id}  {reason}, attempt \
             {attempts}{suffix}: {error}"
        )))?;
    }
    let more = page.next.map(|next| format!("; for more, add --after {next}"));
    output::note(format_args!(
        "{} of {} letters shown; {} already redriven{}",
        count(page.letters.len() as u64),
        count(page.total),
        count(page.redriven),
        more.unwrap_or_default()
    ));
    Ok(())
}

fn print_summary(redrive: &Redrive) -> anyhow::Result<()> {
    let Redrive { matched, redriven, skipped, dry_run, .. } = *redrive;
    for Superseded { topic, partition, offset, id, by_offset } in &redrive.superseded {
        output::line(format_args!(
            "{topic}/{partition}/{offset}  {id}  superseded by offset {by_offset}"
        ))?;
    }
    output::line(format_args!(
        "{} {} of {} matching letters; {} skipped, as their messages are redriven already",
        if dry_run { "would redrive" } else { "redrove" },
        count(redriven),
        count(matched),
        count(skipped)
    ))
}
