//! `offramp status`.

use std::fmt::Write;
use std::time::Duration;

use futures_util::future::try_join_all;
use offramp_admin::{Admin, count, roughly};
use offramp_kafka::Cluster;
use offramp_protocol::status::{QueueStatus, Status};

use crate::output;
use crate::target::Target;

/// Show every queue, and what holds it back
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Only this queue; may be repeated
    #[arg(long, value_name = "NAME")]
    queue: Vec<String>,
    /// The queue that `offramp run --topic` makes, in place of those in the file
    #[arg(long, conflicts_with = "queue")]
    topic: Option<String>,
    /// That queue's group, if it was given one
    #[arg(long, requires = "topic")]
    group: Option<String>,
    /// Print JSON; with --watch, a line each time
    #[arg(long)]
    json: bool,
    /// Show it again every second
    #[arg(long)]
    watch: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let config = args.target.load(args.topic.as_deref(), args.group.as_deref())?;
    let cluster = Cluster::new(&config.kafka)?;
    let names =
        if args.queue.is_empty() { config.queues.keys().cloned().collect() } else { args.queue };
    let admins = names.iter().map(|name| Admin::new(&config, config.queue(name)?, &cluster));
    let admins = admins.collect::<Result<Vec<_>, _>>()?;
    loop {
        let surveys = try_join_all(admins.iter().map(Admin::survey)).await?;
        let status = Status { queues: surveys.into_iter().map(|survey| survey.status).collect() };
        output::line(match args.json {
            true => serde_json::to_string(&status)?,
            false => Vec::from_iter(status.queues.iter().map(render)).join("\n"),
        })?;
        if !args.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn render(queue: &QueueStatus) -> String {
    let unread = queue.unread.map_or_else(|| "unknown".to_owned(), count);
    let mut text = format!("{}: {} workers\n  unread {unread}", queue.name, queue.workers);
    let figures = [
        ("ready", queue.ready),
        ("running", queue.running),
        ("blocked", queue.blocked),
        ("parked", queue.parked),
        ("done", queue.done_total),
        ("dead", queue.dead_total),
    ];
    for (name, figure) in figures {
        let _ = write!(text, "  {name} {}", count(figure));
    }
    for level in queue.priorities.iter().filter(|_| queue.priorities.len() > 1) {
        let _ = write!(
            text,
            "\n  {:<10} ready {}  running {}  parked {}",
            level.name,
            count(level.ready),
            count(level.running),
            count(level.parked)
        );
        if let Some(age) = level.oldest_ready_age_seconds {
            let _ = write!(text, "  oldest {}", roughly(Duration::from_secs_f64(age)));
        }
    }
    for problem in &queue.problems {
        let place = match (&problem.topic, problem.partition, problem.offset) {
            (Some(topic), Some(partition), Some(offset)) => {
                format!(" {topic}/{partition}/{offset}")
            }
            (Some(topic), Some(partition), None) => format!(" {topic}/{partition}"),
            _ => String::new(),
        };
        let _ = write!(
            text,
            "\n  {}{place}: {}\n    → {}",
            problem.code,
            output::printable(&problem.message),
            problem.remedy
        );
    }
    text
}
