//! What a committer does on standby. It waits for the lease that makes it the active one, and takes
//! the queue over if its owner in Redis is this deployment under earlier settings.

use offramp_protocol::Code;
use offramp_store::{Error, OtherOwner};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::{CommitterService, INTERVAL, round};

impl CommitterService {
    /// Waits for the lease. Meanwhile it checks Redis and Kafka, so that the health check can name
    /// the server that is in the way.
    pub(crate) async fn lead(&self) {
        let mut owners_heartbeat = None;
        while timeout(INTERVAL, self.presence.lead()).await.is_err() {
            self.metrics.leading.set(0.0);
            self.presence.report(&[round::PROBLEMS, &[Code::RetentionNear]].concat(), Vec::new());
            // The store needs the Kafka cluster's id to tell whether the queue is this
            // deployment's.
            let knows_cluster = self.kafka.observe(self.cluster.id().await).is_some();
            let mut looked = self.store.live_summary().await.map(drop);
            if let Err(Error::OtherOwner(other)) = &looked
                && knows_cluster
            {
                looked = self.replace_earlier_owner(other, &mut owners_heartbeat).await;
            }
            self.redis.observe(looked);
        }
        self.metrics.leading.set(1.0);
    }

    /// Takes the queue from an owner that is this deployment under its earlier settings. An owner
    /// that has been heard from since `first_heartbeat` is running beside this deployment, so it is
    /// a different one and keeps the queue.
    async fn replace_earlier_owner(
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
