//! Waiting to become the active committer.

use offramp_store::{Error, OtherOwner};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::{Committer, INTERVAL, round};

impl Committer {
    /// Waits for the lease, and names Redis if that is what it is waiting for.
    pub(crate) async fn lead(&self) {
        let mut owners_heartbeat = None;
        while timeout(INTERVAL, self.presence.lead()).await.is_err() {
            self.metrics.leading.set(0.0);
            self.presence.report(round::PROBLEMS, Vec::new());
            // With the cluster's id, Redis can tell whether the queue is this deployment's.
            let knows_cluster = self.kafka.observe(self.cluster.id().await).is_some();
            let mut looked = self.store.live_summary().await.map(drop);
            if let Err(Error::OtherOwner(other)) = &looked
                && knows_cluster
            {
                looked = self.succeed(other, &mut owners_heartbeat).await;
            }
            self.redis.observe(looked);
        }
        self.metrics.leading.set(1.0);
    }

    /// Takes the queue from an owner that is this deployment under its earlier settings. One that
    /// has been heard from since `first_heartbeat` runs beside this one, so it is another.
    async fn succeed(
        &self,
        other: &OtherOwner,
        first_heartbeat: &mut Option<u64>,
    ) -> Result<(), Error> {
        if first_heartbeat.is_none() {
            *first_heartbeat = Some(self.store.owners_last_heartbeat().await?);
            if !other.may_be_earlier_settings() || self.store.has_committer().await? {
                warn!("{}", other.problem(self.store.now()));
            }
        }
        if other.may_be_earlier_settings()
            && self.store.replace_owner(other, *first_heartbeat).await?
        {
            info!("the settings have changed: {}", other.difference());
            return Ok(());
        }
        Err(Error::OtherOwner(other.clone().into()))
    }
}
