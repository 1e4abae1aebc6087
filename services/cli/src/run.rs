//! `offramp run`: loads the configuration from a file or from flags, and runs the services.

use offramp_config::{FlagHandler, FlagQueue, Loader};
use offramp_runtime::{Process, ProcessArgs, Service};
use offramp_scaler::Host;

use crate::clients::Clients;
use crate::fleet::Fleet;
use crate::target::ServerArgs;
use crate::until_drained::UntilDrained;

/// Run every service for every queue, or one queue without a file
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("handler").requires("topic"),
    after_help = "Examples:
  offramp run                                      everything in offramp.toml
  offramp run --only worker --queue emails         one service of one queue
  offramp run --topic emails --http http://localhost:8000/send
  offramp run --topic images --until-drained -- ./resize.sh"
)]
pub struct Args {
    #[command(flatten)]
    process: ProcessArgs,
    /// Only these services, comma-separated
    #[arg(long, value_delimiter = ',', value_name = "SERVICES", ignore_case = true)]
    only: Vec<Service>,
    /// Show progress, and exit once every message is finished and committed
    #[arg(long)]
    until_drained: bool,
    #[command(flatten)]
    servers: ServerArgs,
    /// Run this topic as one queue, in place of those in the file
    #[arg(long, requires = "handler", help_heading = "Without a file")]
    topic: Option<String>,
    /// POST each message to this URL
    #[arg(long, group = "handler", value_name = "URL", help_heading = "Without a file")]
    http: Option<String>,
    /// The consumer group [default: offramp-TOPIC]
    #[arg(long, requires = "topic", help_heading = "Without a file")]
    group: Option<String>,
    /// Where a group with no offsets starts: earliest, latest or committed [default: earliest]
    #[arg(long, requires = "topic", help_heading = "Without a file")]
    start: Option<String>,
    /// How many calls run at once [default: 32 for --http, the number of CPUs for a command]
    #[arg(long, requires = "topic", value_name = "N", help_heading = "Without a file")]
    concurrency: Option<usize>,
    /// Run this command for each message, with the value on its standard input
    #[arg(last = true, group = "handler", value_name = "COMMAND")]
    command: Vec<String>,
}

impl Args {
    /// What a scaler must pass on for its replicas to find the same servers and queue.
    fn host(&self) -> Host {
        let flags = [
            ("topic", self.topic.clone()),
            ("http", self.http.clone()),
            ("group", self.group.clone()),
            ("start", self.start.clone()),
            ("concurrency", self.concurrency.map(|calls| calls.to_string())),
            ("brokers", self.servers.brokers.clone()),
        ];
        let flags =
            flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        let command =
            self.command.first().map(|_| "--".to_owned()).into_iter().chain(self.command.clone());
        // The URL is passed on in a variable. Unlike a flag, a variable has `${NAME}` expanded, so
        // that is escaped.
        let redis = self.servers.redis.iter().map(|url| url.replace("${", "$${"));
        Host {
            log_format: self.process.log_format,
            run_arguments: Some(flags.chain(command).collect()),
            variables: redis.map(|url| ("OFFRAMP_REDIS__URL", url)).collect(),
            ..Host::default()
        }
    }
}

pub async fn run(process: &Process, args: Args) -> anyhow::Result<()> {
    let host = args.host();
    let Args {
        process: process_args,
        only,
        until_drained,
        servers,
        topic,
        http,
        group,
        start,
        concurrency,
        command,
    } = args;
    let handler = http.map_or(FlagHandler::Exec(command), FlagHandler::Http);
    let queue = topic.map(|topic| FlagQueue { topic, handler, group, start, concurrency });
    let config =
        Loader { brokers: servers.brokers, redis: servers.redis, queue, ..process_args.loader() }
            .load()?;
    let queues = process_args.queues(&config)?;
    let cx = process.start(&process_args, config).await?;
    let clients = Clients::new(&cx.config);
    let fleet = Fleet::start(&cx, &clients, &queues, &only, host)?;
    if !until_drained {
        return fleet.join().await;
    }
    let mut drain = UntilDrained::new(&cx, &clients, &queues)?;
    let watching = async {
        let drained = cx.stop.run_until_cancelled(drain.watch()).await.is_some();
        cx.stop.cancel();
        drained
    };
    let (drained, ended) = tokio::join!(watching, fleet.join());
    ended?;
    anyhow::ensure!(drained, "stopped before the queue was drained; run it again to go on");
    drain.confirm().await
}
