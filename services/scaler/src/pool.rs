//! `type = "process"`: the replicas are this process's children.

use std::sync::Arc;
use std::time::Duration;

use offramp_config::format_duration;
use offramp_runtime::{BoundChild, CancellationToken};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::{Instrument, info, warn};

use crate::launcher::Launcher;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// Keeps `min` replicas running until the first count arrives, and then that many.
pub(crate) async fn keep(
    launcher: Launcher,
    min: u32,
    mut counts: watch::Receiver<Option<u32>>,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let launcher = Arc::new(launcher);
    // A token for each replica that is meant to run, and a task for each that still does.
    let (mut wanted, mut running) = (Vec::<CancellationToken>::new(), JoinSet::new());
    let mut highest = 0;
    loop {
        let count = counts.borrow_and_update().unwrap_or(min);
        let count = count.saturating_sub(launcher.resident) as usize;
        highest = count.max(highest);
        // The youngest go first: they are the least likely to be deep in a long job.
        wanted.drain(count.min(wanted.len())..).for_each(|replica| replica.cancel());
        // Those that are still stopping count, or a wavering count could pass `max`.
        while wanted.len() < count && running.len() < highest {
            let dismissed = stop.child_token();
            running.spawn(supervise(launcher.clone(), dismissed.clone()).in_current_span());
            wanted.push(dismissed);
        }
        tokio::select! {
            biased;
            () = stop.cancelled() => break,
            Some(ended) = running.join_next() => ended?,
            changed = counts.changed() => if changed.is_err() { break },
        }
    }
    wanted.iter().for_each(CancellationToken::cancel);
    running.join_all().await;
    Ok(())
}

/// Runs one replica, and starts it again whenever it ends, until it is dismissed.
async fn supervise(launcher: Arc<Launcher>, dismissed: CancellationToken) {
    let (service, mut pause) = (launcher.service, FIRST_PAUSE);
    while !dismissed.is_cancelled() {
        let began = Instant::now();
        let problem = match BoundChild::spawn(&mut launcher.command()) {
            Err(error) => format!("a {service} does not start: {error}"),
            Ok(mut child) => {
                let id = child.id().unwrap_or_default();
                info!("started {service} {id}");
                match dismissed.run_until_cancelled(child.wait()).await {
                    Some(Ok(status)) => format!("{service} {id} has ended with {status}"),
                    Some(Err(error)) => format!("{service} {id} is lost: {error}"),
                    None if child.stop(launcher.grace).await => {
                        return info!("stopped {service} {id}");
                    }
                    None => return warn!("killed {service} {id}, which did not stop in time"),
                }
            }
        };
        if began.elapsed() > LONGEST_PAUSE {
            pause = FIRST_PAUSE;
        }
        warn!("{problem}; starting another in {}", format_duration(pause));
        dismissed.run_until_cancelled(sleep(pause)).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
