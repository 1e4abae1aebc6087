//! Estimates which records of a log have used up half of their life.
//!
//! The moment at which Kafka deletes a record cannot be known, since it deletes whole segments, and
//! a limit on the size moves with the traffic. Half of the life leaves time to act.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use offramp_core::{Offset, Partition};

use crate::admin::AdminClient;
use crate::{Bound, Cluster, Error};

/// A log that was quiet until a moment ago has only young records, which says nothing of its
/// retention. So an estimate from the oldest record is never shorter than this.
const SHORTEST_ESTIMATE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub log_start: Offset,
    /// The records below this offset are older than half of `life`, or gone.
    pub aging_below: Offset,
    /// How long the log keeps a record, if that is known to be limited.
    pub life: Option<Duration>,
}

/// What a topic's settings say of its retention.
#[derive(Clone, Copy)]
struct Limits {
    age: Option<Duration>,
    /// Records may go sooner: the size is limited, or the settings cannot be read.
    may_go_sooner: bool,
}

impl Cluster {
    /// Partitions whose leader did not answer are left out.
    pub async fn retention(
        &self,
        partitions: Vec<Partition>,
    ) -> Result<BTreeMap<Partition, Retention>, Error> {
        self.run_blocking(move |admin| admin.retention(partitions)).await
    }
}

impl AdminClient {
    fn retention(
        &self,
        partitions: Vec<Partition>,
    ) -> Result<BTreeMap<Partition, Retention>, Error> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let starts = Vec::from_iter(partitions.into_iter().map(|of| (of, Bound::Start)));
        let (mut limits, mut found, mut estimated) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for (partition, ((log_start, _), _)) in self.list_offsets(&starts)? {
            if !limits.contains_key(&partition.topic) {
                limits.insert(partition.topic.clone(), self.limits(&partition.topic)?);
            }
            let Limits { age, may_go_sooner } = limits[&partition.topic];
            if may_go_sooner && log_start > 0 {
                estimated.push((partition.clone(), Bound::UnstableTime(0)));
            }
            found.insert(partition, Retention { log_start, aging_below: log_start, life: age });
        }

        // Once a log's start has moved, its oldest record shows how long it keeps one.
        for (partition, (_, written)) in self.list_offsets(&estimated)? {
            let age = now.saturating_sub(Duration::from_millis(written.max(0) as u64));
            if let Some(Retention { life, .. }) = found.get_mut(&partition) {
                *life = life.iter().copied().chain([age.max(SHORTEST_ESTIMATE)]).min();
            }
        }

        let half_life_ago = |(partition, retention): (&Partition, &Retention)| {
            let time = now.saturating_sub(retention.life? / 2);
            Some((partition.clone(), Bound::UnstableTime(time.as_millis() as i64)))
        };
        let searches = Vec::from_iter(found.iter().filter_map(half_life_ago));
        let first_young = self.list_offsets(&searches)?;
        for (partition, retention) in found.iter_mut().filter(|(_, of)| of.life.is_some()) {
            retention.aging_below = first_young.get(partition).map_or(Offset::MAX, |of| of.0.0);
        }
        Ok(found)
    }

    fn limits(&self, topic: &str) -> Result<Limits, Error> {
        let settings = match self.topic_settings(topic) {
            Err(Error::Denied { .. }) => BTreeMap::new(),
            settings => settings?,
        };
        let Some(policy) = settings.get("cleanup.policy") else {
            return Ok(Limits { age: None, may_go_sooner: true });
        };
        // Kafka writes "no limit" as -1, which does not parse as `u64` and so becomes `None`.
        let limit = |setting: &str| {
            settings.get(setting)?.parse::<u64>().ok().filter(|_| policy.contains("delete"))
        };
        let age = limit("retention.ms").map(Duration::from_millis);
        Ok(Limits { age, may_go_sooner: limit("retention.bytes").is_some() })
    }
}
