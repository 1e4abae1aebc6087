//! `offramp pause` and `offramp resume`: stop and restart a queue, a topic or a partition.

use offramp_admin::PauseResult;

use crate::output;
use crate::target::{QueueArgs, ScopeArgs};

/// Stop all workers from taking new messages, until `offramp resume`
#[derive(clap::Args)]
#[command(after_help = "Examples:
  offramp pause emails
  offramp pause emails --topic newsletters --partition 3")]
pub struct Pause {
    #[command(flatten)]
    queue: QueueArgs,
    #[command(flatten)]
    scope: ScopeArgs,
}

/// Resume after a pause or a drain
#[derive(clap::Args)]
#[command(after_help = "Example:\n  offramp resume emails")]
pub struct Resume {
    #[command(flatten)]
    queue: QueueArgs,
    #[command(flatten)]
    scope: ScopeArgs,
}

pub async fn pause(args: Pause) -> anyhow::Result<()> {
    let (_, admin) = args.queue.open()?;
    let result = admin.pause(&args.scope.into()).await?;
    report(&admin.queue.name, &result, "is paused; calls that have begun will finish")
}

pub async fn resume(args: Resume) -> anyhow::Result<()> {
    let (_, admin) = args.queue.open()?;
    report(&admin.queue.name, &admin.resume(&args.scope.into()).await?, "is resumed")
}

fn report(queue: &str, result: &PauseResult, state: &str) -> anyhow::Result<()> {
    let scope = if result.scope.is_whole() { String::new() } else { format!(": {}", result.scope) };
    output::line(format_args!("{queue}{scope} {state}"))?;
    result.warning().into_iter().for_each(output::note);
    Ok(())
}
