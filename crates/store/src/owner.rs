//! Which deployment a queue belongs to.
//!
//! Two deployments may share a Redis and a queue's name by mistake. So every script is told the
//! owner that its caller has accepted as its own deployment, and does nothing under any other.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use offramp_config::{ClusterId, Config, Queue};
use offramp_core::Timestamp;
use offramp_protocol::{Code, Owner, Problem, Stored};

use crate::script::{BEGIN_ROUND, SET_OWNER};
use crate::{Error, Store, new_token};

/// A stamp that no owner has.
const NO_SUCH_OWNER: &str = "?";

/// The owner as Redis has it. Its stamp changes whenever it does.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recorded {
    stamp: String,
    /// `None` until a committer has opened a partition.
    owner: Option<Owner>,
}

/// Why this process may not use the queue.
#[derive(Clone, Debug, thiserror::Error)]
#[error("its queue {queue} belongs to another deployment, which has {theirs} and not {ours}")]
pub struct OtherOwner {
    queue: String,
    theirs: String,
    ours: String,
    stamp: String,
    kinship: Kinship,
}

/// Whether the owner may be this very deployment, before a change of its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kinship {
    Unrelated,
    /// The same group and cluster. What is staged is of topics that are no longer read.
    OtherTopics,
    /// The same, except that `redis.deployment` has been added or removed.
    Renamed,
}

/// This process's deployment, and what it has made of the owners that it has met.
#[derive(Debug)]
pub(crate) struct Ownership {
    queue: Arc<Queue>,
    deployment: Option<String>,
    brokers: String,
    cluster: ClusterId,
    judged: Mutex<Judged>,
}

#[derive(Debug, Default)]
struct Judged {
    accepted: Option<Recorded>,
    refused: Option<(OtherOwner, Instant)>,
}

impl Recorded {
    pub fn read((stamp, origin, record): (String, String, Option<Vec<u8>>)) -> Result<Self, Error> {
        let rest = record.as_deref().map(Owner::decode).transpose()?.unwrap_or_default();
        Ok(Self { stamp, owner: rest.with_origin(&origin) })
    }
}

impl OtherOwner {
    pub const REMEDY: &str = "give each deployment its own redis.prefix or queue name; or, once the \
        other has stopped for good, take the queue over with offramp seek";

    /// Whether the queue passes to this deployment by itself, if the owner has stopped.
    pub fn may_be_earlier_settings(&self) -> bool {
        self.kinship != Kinship::Unrelated
    }

    pub fn difference(&self) -> String {
        format!("{} before, and now {}", self.theirs, self.ours)
    }

    pub fn problem(&self, now: Timestamp) -> Problem {
        let message = format!("Redis is shared, and {self}");
        let mut remedy = format!("{} {}", Self::REMEDY, self.queue);
        if self.may_be_earlier_settings() {
            remedy +=
                "; to change this setting, stop all the old processes before starting new ones";
        }
        Problem::new(Code::OtherOrigin, now, message, remedy)
    }
}

impl Ownership {
    pub fn new(config: &Config, queue: &Arc<Queue>) -> Self {
        Self {
            queue: queue.clone(),
            deployment: config.redis.deployment.clone(),
            brokers: config.kafka.brokers.to_string(),
            cluster: config.kafka.cluster_id.clone(),
            judged: Mutex::default(),
        }
    }

    /// The stamp to send with a script.
    pub fn accepted_stamp(&self) -> String {
        // The cluster's id may have become known since the owner was accepted.
        let is_still_ours = |recorded: &&Recorded| {
            recorded.owner.as_ref().is_none_or(|owner| self.other_cluster(owner).is_none())
        };
        let judged = self.judged();
        let accepted = judged.accepted.as_ref().filter(is_still_ours);
        accepted.map_or(NO_SUCH_OWNER, |recorded| &recorded.stamp).to_owned()
    }

    /// Gives the owner's stamp, unless it is another deployment.
    pub fn accept(&self, recorded: Recorded) -> Result<String, Error> {
        let mut judged = self.judged();
        judged.accepted = None;
        if let Some(other) = self.compare(&recorded) {
            judged.refused = Some((other.clone(), Instant::now()));
            return Err(Error::OtherOwner(other.into()));
        }
        // When Redis has been emptied, the owner gets the time to record itself again.
        let patience = self.queue.lease * 2 + Duration::from_secs(5);
        if let (None, Some((other, when))) = (&recorded.owner, &judged.refused)
            && when.elapsed() < patience
        {
            return Err(Error::OtherOwner(other.clone().into()));
        }
        *judged = Judged { accepted: Some(recorded.clone()), refused: None };
        Ok(recorded.stamp)
    }

    fn compare(&self, recorded: &Recorded) -> Option<OtherOwner> {
        let (owner, queue) = (recorded.owner.as_ref()?, &self.queue);
        let other = |theirs, ours, kinship| {
            let (queue, stamp) = (queue.name.clone(), recorded.stamp.clone());
            Some(OtherOwner { queue, theirs, ours, stamp, kinship })
        };
        let name = |deployment: &Option<String>| match deployment {
            Some(name) => format!("redis.deployment = {name:?}"),
            None => "an unset redis.deployment".to_owned(),
        };
        // Where only the origin is stored, the topics and the deployment are unknown.
        let is_whole = !owner.topics.is_empty();
        let is_renamed = is_whole && owner.deployment != self.deployment;
        let shares_a_topic = owner.topics == queue.topics.canonical()
            || owner.found_topics.iter().any(|topic| queue.topics.matches(topic));
        if owner.group != queue.group {
            other(format!("group {}", owner.group), queue.group.clone(), Kinship::Unrelated)
        } else if let Some(ours) = self.other_cluster(owner) {
            other(format!("Kafka cluster {}", owner.cluster), ours.to_string(), Kinship::Unrelated)
        } else if is_renamed && owner.deployment.is_some() && self.deployment.is_some() {
            other(name(&owner.deployment), name(&self.deployment), Kinship::Unrelated)
        } else if is_whole && !shares_a_topic {
            let theirs = format!("the topics {}", owner.topics);
            other(theirs, queue.topics.canonical(), Kinship::OtherTopics)
        } else if is_renamed {
            other(name(&owner.deployment), name(&self.deployment), Kinship::Renamed)
        } else {
            None
        }
    }

    /// This process's cluster, if that is known and is not the owner's.
    fn other_cluster(&self, owner: &Owner) -> Option<Arc<str>> {
        self.cluster.get().filter(|ours| **ours != *owner.cluster)
    }

    fn ours(&self, found_topics: Vec<String>) -> Owner {
        Owner {
            group: self.queue.group.clone(),
            cluster: self.cluster.get().expect("the caller has asked Kafka").to_string(),
            brokers: self.brokers.clone(),
            deployment: self.deployment.clone(),
            topics: self.queue.topics.canonical(),
            found_topics,
        }
    }

    fn judged(&self) -> MutexGuard<'_, Judged> {
        self.judged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store {
    /// The deployment that the queue belongs to, if it is not this one.
    pub async fn other_owner(&self) -> Result<Option<OtherOwner>, Error> {
        match self.run::<redis::Value>(&BEGIN_ROUND.call()).await {
            Err(Error::OtherOwner(other)) => Ok(Some(*other)),
            reply => reply.map(|_| None),
        }
    }

    /// The owner that was last found to be this deployment, if one is recorded.
    pub fn accepted_owner(&self) -> Option<Owner> {
        self.0.ownership.judged().accepted.as_ref()?.owner.clone()
    }

    /// Records this deployment as the owner, unless it is already. Only the active committer may,
    /// and the cluster's id must be known.
    pub async fn record_owner(&self, found_topics: Vec<String>) -> Result<(), Error> {
        let ours = self.0.ownership.ours(found_topics);
        if self.accepted_owner().as_ref() != Some(&ours) {
            self.run::<redis::Value>(&self.own(&ours, "update", None)).await?;
        }
        Ok(())
    }

    /// When any process of the owner was last heard from, in a form that is only to be compared.
    pub async fn owners_last_heartbeat(&self) -> Result<u64, Error> {
        let mut command = redis::cmd("HGET");
        command.arg(self.keys().state()).arg("seen");
        Ok(self.0.connection.query::<Option<u64>>(&command).await?.unwrap_or(0))
    }

    /// Whether some committer holds the queue's lease.
    pub async fn has_committer(&self) -> Result<bool, Error> {
        self.0.connection.query(redis::cmd("EXISTS").arg(self.keys().lease("committer"))).await
    }

    /// Takes the queue from another owner, and drops what that has staged. False if its committer is
    /// running, or if it has been heard from since `silent_since`. The cluster's id must be known.
    pub async fn replace_owner(
        &self,
        other: &OtherOwner,
        silent_since: Option<u64>,
    ) -> Result<bool, Error> {
        let ours = self.0.ownership.ours(self.0.ownership.queue.topics.names().to_vec());
        let mode = if other.kinship == Kinship::Renamed { "keep" } else { "wipe" };
        let call = self.own(&ours, mode, silent_since);
        Ok(matches!(self.run_under(redis::pipe(), &call, &other.stamp).await?, Ok((true,))))
    }

    fn own(&self, owner: &Owner, mode: &str, silent_since: Option<u64>) -> crate::script::Call {
        let (keys, mut call) = (self.keys(), SET_OWNER.call());
        call.key(keys.lease("committer")).key(keys.lease("prioritizer")).key(keys.processes());
        call.key(keys.pauses()).key(keys.confirmed()).key(keys.notices()).key(keys.unsettled());
        call.arg(owner.origin()).arg(new_token().to_string()).bytes(owner.encode()).arg(mode);
        call.arg(silent_since.map(|seen| seen.to_string()).unwrap_or_default());
        call
    }
}
