//! `offramp drain`: stops a queue at a clean offset, so that a plain consumer can take over.
//! `offramp-admin` does the work, and this file shows progress and runs any missing service.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::bail;
use offramp_admin::{Admin, Drained, Task, TaskProgress, count};
use offramp_protocol::Severity;
use offramp_runtime::Process;
use offramp_runtime::Service::{Committer, Ingestor, Prioritizer, Worker};

use crate::progress::ProgressDisplay;
use crate::target::QueueArgs;
use crate::{output, temporary_services};

/// How often a running drain checks for problems that hold it back.
const DIAGNOSIS_INTERVAL: Duration = Duration::from_secs(5);

/// Stop at a clean offset, so that a plain consumer can take over
#[derive(clap::Args)]
#[command(after_help = "Example:\n  offramp drain emails")]
pub struct Args {
    #[command(flatten)]
    queue: QueueArgs,
}

pub async fn run(process: &Process, args: Args) -> anyhow::Result<()> {
    let (config, admin) = args.queue.open()?;
    let (display, most_unfinished) = (ProgressDisplay::new(), AtomicU64::new(0));
    let report = |progress: TaskProgress| {
        if progress.task == Task::FinishingEarlierMessages
            && progress.total > most_unfinished.fetch_max(progress.total, Ordering::Relaxed)
        {
            display.note(format_args!(
                "up to {} to finish",
                output::counted(progress.total as usize, "message")
            ));
        }
        display.show(progress);
    };
    let drain = async {
        tokio::select! {
            drained = admin.drain(&report) => Ok(drained?),
            never = print_problems(&admin, &display) => match never {},
        }
    };
    let services = [Worker, Ingestor, Prioritizer, Committer];
    let drained =
        temporary_services::during(process, config, &admin, &services, &display, drain).await?;
    drop(display);
    let (name, group) = (&admin.queue.name, &admin.queue.group);
    match drained {
        Drained::At(commits) => {
            if most_unfinished.into_inner() == 0 {
                output::note("there were no earlier messages to finish");
            }
            for (partition, offset) in commits {
                output::line(format_args!("{partition}: committed {offset}"))?;
            }
            output::line(format_args!(
                "{name} is drained and paused; stop Offramp, and a plain consumer of group {group} \
                 can take over"
            ))
        }
        Drained::Blocked { total, first } => {
            for (address, words) in &first {
                output::line(format_args!("{address}: {}", output::printable(words)))?;
            }
            let more = total - first.len() as u64;
            if more > 0 {
                output::line(format_args!("and {} more", count(more)))?;
            }
            bail!(
                "{name} is not drained, because of parked messages ({}); wait for them, or use \
                 offramp message retry or offramp message dead-letter, and drain again; offramp \
                 resume {name} calls the drain off",
                count(total)
            )
        }
    }
}

/// Prints each kind of error that stops the work, such as a handler that is down, once.
async fn print_problems(admin: &Admin, display: &ProgressDisplay) -> Infallible {
    let mut printed = Vec::new();
    loop {
        tokio::time::sleep(DIAGNOSIS_INTERVAL).await;
        for problem in admin.survey().await.into_iter().flat_map(|survey| survey.status.problems) {
            if problem.severity == Severity::Error && !printed.contains(&problem.code) {
                display.note(output::printable(&problem.to_string()));
                printed.push(problem.code);
            }
        }
    }
}
