//! `offramp pause` and `offramp resume`: stop and restart a queue, a topic, a partition or a tenant.

use offramp_admin::{PauseResult, PauseTarget};

use crate::output;
use crate::target::{QueueArgs, ScopeArgs};

/// Stop all workers from taking new messages, until `offramp resume`
#[derive(clap::Args)]
#[command(after_help = "Examples:
  offramp pause emails
  offramp pause emails --topic newsletters --partition 3
  offramp pause emails --tenant acme")]
pub struct Pause {
    #[command(flatten)]
    queue: QueueArgs,
    #[command(flatten)]
    target: TargetArgs,
}

/// Resume after a pause or a drain
#[derive(clap::Args)]
#[command(after_help = "Examples:
  offramp resume emails
  offramp resume emails --tenant acme")]
pub struct Resume {
    #[command(flatten)]
    queue: QueueArgs,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(clap::Args)]
struct TargetArgs {
    #[command(flatten)]
    scope: ScopeArgs,
    /// Only this tenant, in all topics and partitions
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
}

impl TargetArgs {
    fn target(self) -> Result<PauseTarget, offramp_config::Error> {
        PauseTarget::new(self.scope.into(), self.tenant).map_err(offramp_config::Error::new)
    }
}

pub async fn pause(args: Pause) -> anyhow::Result<()> {
    let (_, admin) = args.queue.open()?;
    let result = admin.pause(&args.target.target()?).await?;
    report(&admin.queue.name, &result, "is paused; calls that have begun will finish")
}

pub async fn resume(args: Resume) -> anyhow::Result<()> {
    let (_, admin) = args.queue.open()?;
    let result = admin.resume(&args.target.target()?).await?;
    let state = if result.was_not_paused { "was not paused" } else { "is resumed" };
    report(&admin.queue.name, &result, state)
}

fn report(queue: &str, result: &PauseResult, state: &str) -> anyhow::Result<()> {
    match &result.target {
        PauseTarget::Part(scope) if scope.is_whole() => output::line(format!("{queue} {state}")),
        target => output::line(format!("{queue}: {target} {state}")),
    }?;
    result.warning().into_iter().for_each(output::note);
    Ok(())
}
