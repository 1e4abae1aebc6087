//! `offramp demo`: a mail queue on temporary servers, under an ordinary `offramp run`.
//!
//! `workload` only produces messages. Every line about what became of a message comes from
//! `mailer`, the queue's handler, or from `monitor`, which watches Redis, Kafka and NATS.

mod mail;
mod mailer;
mod screen;
mod servers;
mod story;
mod watching;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use offramp_admin::{Admin, count};
use offramp_config::Config;
use offramp_kafka::{Cluster, MockBroker};
use offramp_runtime::{CancellationToken, Context, Process, ProcessArgs};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use self::mailer::Mailer;
use self::screen::Screen;
use self::servers::{Addresses, Servers};

const QUEUE: &str = "emails";
const DEAD_LETTERS: &str = "emails.dead";
const PARTITIONS: i32 = 3;
const START_LIMIT: Duration = Duration::from_secs(60);

/// Watch a sample workload on temporary servers; needs redis-server and nats-server
#[derive(clap::Args)]
#[command(after_help = "Example:\n  offramp demo --duration 1m")]
pub struct Args {
    /// Stop after this long, such as 30s [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = offramp_config::parse_duration)]
    duration: Option<Duration>,
}

pub async fn run(process: &Process, args: Args) -> anyhow::Result<()> {
    let programs = servers::find_programs()?;
    let topics = [(QUEUE, PARTITIONS), (DEAD_LETTERS, 1), ("emails.redrive", 1)];
    let kafka = MockBroker::start(&topics)?;
    let handler = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on loopback")?;
    let addresses = Addresses::choose()?;
    let settings = include_str!("offramp.toml")
        .replace("{kafka}", &kafka.address())
        .replace("{redis}", &addresses.redis.to_string())
        .replace("{nats}", &addresses.nats.to_string())
        .replace("{console}", &addresses.console.to_string())
        .replace("{handler}", &handler.local_addr()?.to_string());
    // Signals are caught from here on, before there is anything to clean up.
    let cx = process.start(&ProcessArgs::default(), Config::parse(&settings)?).await?;
    let mut hangup = signal(SignalKind::hangup())?;

    let screen = Screen::new(cx.stop.clone());
    let mailer = Arc::new(Mailer::new(screen.clone()));
    // The handler must outlive the workers, which finish their calls when they are stopped.
    tokio::spawn(mailer.clone().serve(handler));
    let mut servers = Servers::new(&settings)?;
    let demo = async {
        let ready = async {
            servers.start(&programs, &addresses).await?;
            let admin =
                Admin::new(&cx.config, cx.config.queue(QUEUE)?, &Cluster::new(&cx.config.kafka)?)?;
            tokio::select! {
                () = watching::await_services(&admin) => anyhow::Ok(admin),
                failure = servers.failure() => Err(failure),
            }
        };
        let admin = (timeout(START_LIMIT, ready).await)
            .map_err(|_| servers.blame("offramp", "is not ready after a minute"))??;
        introduce(&screen, &kafka, &addresses, &servers).await;
        tokio::select! {
            failure = servers.failure() => Err(failure),
            failure = perform(&cx, &admin, &mailer, &screen) => failure,
            () = sleep(args.duration.unwrap_or(Duration::MAX)) => Ok(()),
        }
    };
    let result = tokio::select! {
        biased;
        () = cx.stop.cancelled() => Ok(()),
        _ = hangup.recv() => Ok(()),
        result = demo => result,
    };
    cx.stop.cancel();
    servers.stop().await?;
    result?;
    screen.plain(format_args!(
        "\nThe handler finished {} mails. The servers are stopped and their files removed.\n\
         Next: offramp run --topic TOPIC -- COMMAND",
        count(mailer.sent())
    ));
    Ok(())
}

/// Produces the workload and shows its effects. Returns only if something fails.
async fn perform(
    cx: &Context,
    admin: &Admin,
    mailer: &Mailer,
    screen: &Screen,
) -> anyhow::Result<()> {
    let (status, statuses) = tokio::sync::watch::channel(Default::default());
    let listening = CancellationToken::new();
    let telling = async {
        listening.cancelled().await;
        story::tell(&cx.config, mailer, screen, statuses).await
    };
    tokio::try_join!(
        watching::scale_events(cx, screen, &listening),
        watching::queue(admin, screen, status),
        telling,
    )
    .map(drop)
}

async fn introduce(screen: &Screen, kafka: &MockBroker, addresses: &Addresses, servers: &Servers) {
    let Addresses { redis, nats, console } = addresses;
    screen.heading("Offramp demo: the Kafka topic \"emails\" as a work queue. Ctrl-C ends it.");
    screen.plain(format_args!(
        "\n  servers    Kafka (embedded) {}, Redis {redis}, NATS {nats}",
        kafka.address()
    ));
    if TcpStream::connect(console).await.is_ok() {
        screen.plain(format_args!("  dashboard  http://{console}"));
    }
    screen.plain(format_args!("  try        offramp status --config {}", servers.file().display()));
    screen.start_clock();
}
