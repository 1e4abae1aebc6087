//! The commits that Kafka has confirmed. Workers never talk to Kafka, so the committer copies the
//! commits to Redis for them.

use std::collections::BTreeMap;

use offramp_core::Partition;
use offramp_protocol::{Confirmed, Stored};
use redis::Value;

use crate::script::CONFIRM;
use crate::{Error, Store};

impl Store {
    /// Each open partition's commit, as Kafka confirmed it up to a second ago.
    pub async fn confirmed(&self) -> Result<BTreeMap<Partition, Confirmed>, Error> {
        let read = |(field, value): (String, Vec<u8>)| {
            let partition = Partition::parse(&field).ok_or_else(|| Error::damaged("partition"))?;
            Ok((partition, Confirmed::decode(&value)?))
        };
        self.scan(self.keys().confirmed()).await?.into_iter().map(read).collect()
    }

    /// Stores the commits that differ from those in Redis. They are compared with a fresh read,
    /// because Redis may have been emptied at any time.
    pub async fn confirm(&self, commits: &BTreeMap<Partition, Confirmed>) -> Result<(), Error> {
        let known = self.confirmed().await?;
        let changed: Vec<_> =
            commits.iter().filter(|(partition, new)| known.get(partition) != Some(new)).collect();
        if changed.is_empty() {
            return Ok(());
        }
        let mut call = CONFIRM.call();
        call.key(self.keys().confirmed());
        for (partition, commit) in changed {
            call.arg(partition.to_string()).bytes(commit.encode());
        }
        self.run::<Value>(&call).await.map(drop)
    }
}
