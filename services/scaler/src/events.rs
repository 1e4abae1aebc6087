//! From scale events to counts: fresh ones only, in order, and within bounds.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use jiff::Timestamp;
use offramp_config::{Bounds, Queue};
use offramp_nats::Server;
use offramp_protocol::{Scale, ScaleEvent, instant};
use offramp_runtime::{Context, Service};
use offramp_store::{Store, Stores};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

/// After this long without an event, the counts are read from Redis.
const SILENCE: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_secs(1);
/// A stream of bad events must not flood the log.
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);

/// One service whose count is applied.
pub(crate) struct Target {
    service: Service,
    bounds: Bounds,
    /// Every event is passed on, also a repeat, which is the occasion to try again after a failure.
    desired: watch::Sender<Option<u32>>,
    newest: Timestamp,
}

impl Target {
    pub fn new(service: Service, bounds: Bounds, desired: watch::Sender<Option<u32>>) -> Self {
        Self { service, bounds, desired, newest: Timestamp::MIN }
    }
}

pub(crate) async fn listen(
    cx: Context,
    queue: Arc<Queue>,
    stores: Stores,
    nats: Server,
    mut targets: Vec<Target>,
) -> anyhow::Result<()> {
    let (sender, mut events) = tokio::sync::mpsc::channel::<Result<ScaleEvent, String>>(16);
    let from_nats = async {
        let link = nats.link(&cx.health).await;
        let mut subscription = link.subscribe(&queue.name).await?;
        info!("listening for {} on {}", Scale::subject(&queue.name, "*"), nats.name());
        while let Some(event) = subscription.next().await {
            sender.send(event).await.ok()?;
        }
        None::<()>
    };
    // A scaler need not have Redis. Where it does, a queue at zero workers never waits for NATS.
    let store = stores.open(&queue).ok();
    let applying = async {
        let help = "Scale events that were stale or malformed";
        let ignored = cx.metrics.counter("scale_events_ignored", help, &[("queue", &queue.name)]);
        let (mut heard, mut complained) = (Instant::now(), None::<Instant>);
        loop {
            let event = tokio::select! {
                biased;
                Some(event) = events.recv() => event,
                stored = stored(store.as_ref(), heard) => {
                    for (scale, time) in stored {
                        // That of a monitor that has stopped is stale, which is no news.
                        let _ = apply(&mut targets, &scale, time);
                    }
                    continue;
                }
            };
            match event.and_then(|event| apply(&mut targets, &event.data, event.time)) {
                Ok(()) => heard = Instant::now(),
                Err(problem) => {
                    ignored.inc();
                    if complained.is_none_or(|at| at.elapsed() >= COMPLAIN_EVERY) {
                        complained = Some(Instant::now());
                        warn!("ignoring a scale event: {}", shorten(&problem));
                    }
                }
            }
        }
    };
    tokio::select! {
        () = cx.stop.cancelled() => Ok(()),
        ended = from_nats => ended.context("the connection has ended"),
        () = applying => Ok(()),
    }
}

/// The monitor's decisions in Redis, once NATS has been silent for too long.
async fn stored(store: Option<&Store>, heard: Instant) -> Vec<(Scale, Timestamp)> {
    let Some(store) = store else { return std::future::pending().await };
    sleep(SILENCE.saturating_sub(heard.elapsed()).max(POLL)).await;
    let scales = store.scales().await.unwrap_or_default();
    scales.into_iter().map(|(scale, at)| (scale, instant(at))).collect()
}

fn apply(targets: &mut [Target], scale: &Scale, time: Timestamp) -> Result<(), String> {
    let target = targets.iter_mut().find(|target| target.service.name() == scale.service);
    let target = target.ok_or("only workers and ingestors are scaled")?;
    let age = Timestamp::now().duration_since(time);
    // One from the future would also make every later event look overtaken.
    if age.unsigned_abs() > Scale::FRESH_FOR {
        let (seconds, side) =
            (age.as_secs().abs(), if age.is_negative() { "ahead" } else { "old" });
        return Err(format!(
            "it is {seconds} s {side}; if all are, compare Redis's clock with ours"
        ));
    }
    if time < target.newest {
        return Err("a newer one has been applied".to_owned());
    }
    target.newest = time;
    let count = scale.desired.clamp(target.bounds.min, target.bounds.max);
    if target.desired.send_replace(Some(count)) != Some(count) {
        let bounded = if count == scale.desired { "" } else { ", as this scaler's bounds allow" };
        info!("scaling {}s to {count}{bounded} ({})", target.service, shorten(&scale.reason));
    }
    Ok(())
}

/// Text from an event, fit for one line of a log.
fn shorten(text: &str) -> String {
    text.chars().take(200).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
