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

use crate::meter::Meter;
use crate::target::Named;
use crate::{output, stand_ins};

/// How often a running drain checks for problems that hold it back.
const DIAGNOSIS: Duration = Duration::from_secs(5);

/// Stop at a clean offset, so that a plain consumer can take over
#[derive(clap::Args)]
#[command(after_help = "Example:\n  offramp drain emails")]
pub struct Args {
    #[command(flatten)]
    queue: Named,
}

pub async fn run(process: &Process, args: Args) -> anyhow::Result<()> {
    let (config, admin) = args.queue.open()?;
    let (meter, gaps) = (Meter::new(), AtomicU64::new(0));
    let report = |progress: TaskProgress| {
        if progress.task == Task::FinishingEarlierMessages
            && progress.total > gaps.fetch_max(progress.total, Ordering::Relaxed)
        {
            meter.note(format_args!(
                "up to {} to finish",
                output::counted(progress.total as usize, "message")
            ));
        }
        meter.show(progress);
    };
    let drain = async {
        tokio::select! {
            drained = admin.drain(&report) => Ok(drained?),
            never = name_problems(&admin, &meter) => match never {},
        }
    };
    let services = [Worker, Ingestor, Prioritizer, Committer];
    let drained = stand_ins::during(process, config, &admin, &services, &meter, drain).await?;
    drop(meter);
    let (name, group) = (&admin.queue.name, &admin.queue.group);
    match drained {
        Drained::At(commits) => {
            if gaps.into_inner() == 0 {
                output::note("there were no gaps to finish");
            }
            for (partition, offset) in commits {
                output::line(format_args!("{partition}: committed {offset}"))?;
            }
            output::line(format_args!(
                "{name} is drained and paused; stop Offramp, and a plain consumer of group {group} can take over"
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
                "{name} is not drained, because of parked messages ({}); wait for them, or use offramp message retry or offramp message dead-letter, and drain again; offramp resume {name} calls the drain off",
                count(total)
            )
        }
    }
}

/// Prints each kind of error that stops the work, such as a handler that is down, once.
async fn name_problems(admin: &Admin, meter: &Meter) -> Infallible {
    let mut said = Vec::new();
    loop {
        tokio::time::sleep(DIAGNOSIS).await;
        for problem in admin.survey().await.into_iter().flat_map(|survey| survey.status.problems) {
            if problem.severity == Severity::Error && !said.contains(&problem.code) {
                meter.note(output::printable(&problem.to_string()));
                said.push(problem.code);
            }
        }
    }
}
