//! `offramp pause` and `offramp resume`: stop and restart a queue, a topic or a partition.

use offramp_core::Scope;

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
    let scope = admin.pause(&args.scope.into()).await?;
    let name = name(&admin.queue.name, &scope);
    output::line(format_args!("{name} is paused; calls that have begun will finish"))
}

pub async fn resume(args: Resume) -> anyhow::Result<()> {
    let (_, admin) = args.queue.open()?;
    let scope = admin.resume(&args.scope.into()).await?;
    output::line(format_args!("{} is resumed", name(&admin.queue.name, &scope)))
}

fn name(queue: &str, scope: &Scope) -> String {
    if scope.is_whole() { queue.to_owned() } else { format!("{queue}: {scope}") }
}
