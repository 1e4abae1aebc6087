//! `offramp status`: measures each queue through `offramp-admin`, and prints the result as text or
//! JSON, once or every second.

mod problems;
mod table;
mod tenants;
mod view;

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use offramp_admin::{Admin, StatusReport};
use offramp_kafka::Cluster;
use offramp_protocol::status::Status;
use offramp_store::Stores;
use tokio::time::MissedTickBehavior;

use self::table::Throughput;
use self::view::StatusRenderer;
use crate::output;
use crate::target::{self, ConfigArgs};

/// Show every queue, and what holds it back
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  offramp status                     problems first, each with its remedy
  offramp status --watch             live, with rates, until Ctrl-C
  offramp status --json | jq '.queues[].problems'
  offramp status --topic emails      the queue of `offramp run --topic emails`

It needs no service running, and exits 1 only if Redis gives no figures.")]
pub struct Args {
    #[command(flatten)]
    target: ConfigArgs,
    /// Only this queue; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    queue: Vec<String>,
    /// Show the queue that you started with `offramp run --topic`, not those in the file
    #[arg(long, conflicts_with = "queue")]
    topic: Option<String>,
    /// With --topic, the --group that you gave to `offramp run`
    #[arg(long, requires = "topic")]
    group: Option<String>,
    /// Print JSON; with --watch, one line for each update
    #[arg(long)]
    json: bool,
    /// Show it again every second
    #[arg(long, short)]
    watch: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let config = args.target.load(args.topic.as_deref(), args.group.as_deref())?;
    let cluster = Cluster::new(&config.kafka)?;
    let chosen = target::queues(&config, &args.queue)?;
    let stores = Stores::new(&config);
    let admins = chosen
        .iter()
        .map(|queue| stores.open(queue).map(|store| Admin::over(&config, queue, &cluster, &store)));
    let admins = admins.collect::<Result<Vec<_>, _>>()?;

    let mut throughputs = HashMap::<String, Throughput>::new();
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        seconds.tick().await;
        let queues = join_all(admins.iter().map(Admin::status_report)).await;
        let (renderer, is_first) = (StatusRenderer::of_stdout(), throughputs.is_empty());
        for queue in queues.iter().filter(|_| args.watch) {
            throughputs.entry(queue.name().to_owned()).or_default().add(queue.figures());
        }
        let is_unknown = queues.iter().any(|queue: &StatusReport| queue.figures().is_none());
        output::line(match (args.json, args.watch) {
            (true, _) => serde_json::to_string(&Status { queues })?,
            (false, false) => renderer.page(&queues, &throughputs).join("\n"),
            (false, true) => renderer.frame(&queues, &throughputs, is_first),
        })?;
        if !args.watch {
            anyhow::ensure!(!is_unknown, "without Redis the figures are unknown");
            return Ok(());
        }
    }
}
