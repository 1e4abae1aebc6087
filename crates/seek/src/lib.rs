//! Moving a queue's offsets. Internal: nothing here is a stable API.
//!
//! The active committer carries a seek out, so that no commit of its own can cross it. Operators'
//! commands use the same code to show what a seek would do, and to take over a stopped deployment.

mod scope;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use offramp_config::Queue;
use offramp_core::{
    CommitMetadata, Cursors, Delivery, Offset, Offsets, Partition, Scope, Start, Timestamp,
    UnfinishedOffsets,
};
use offramp_kafka::{Bound, Cluster, GroupOffset};
use offramp_protocol::{Move, SeekTarget, decode_metadata, encode_metadata};
use offramp_store::{OtherOwner, PartitionOpening, Store, new_token};
use tokio::time::sleep;

pub use crate::scope::{resolve_scope, unknown_scope};

const POLL: Duration = Duration::from_millis(100);

/// One partition's part of a seek.
struct Planned {
    effect: Move,
    metadata: CommitMetadata,
    /// The generation in Redis.
    replaces: Option<u32>,
}

/// The seeks of one queue.
#[derive(Clone, Copy)]
pub struct Seeker<'a> {
    pub queue: &'a Arc<Queue>,
    pub store: &'a Store,
    pub cluster: &'a Cluster,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use Redis: {0}; {remedy}", remedy = .0.remedy())]
    Redis(offramp_store::Error),
    #[error(transparent)]
    Kafka(#[from] offramp_kafka::Error),
    /// The request makes no sense as the queue stands. The text says why, and what to do instead.
    #[error("{0}")]
    Refused(String),
}

// Not `#[from]`, which would make it the error's source and so print it twice.
impl From<offramp_store::Error> for Error {
    fn from(error: offramp_store::Error) -> Self {
        Self::Redis(error)
    }
}

impl Seeker<'_> {
    /// What a seek would do now, or why it would be refused.
    pub async fn preview(&self, scope: &Scope, target: SeekTarget) -> Result<Vec<Move>, Error> {
        let is_ours = self.other_owner().await?.is_none();
        let plans = self.plan(scope, target, is_ours).await?;
        Ok(plans.into_iter().map(|plan| plan.effect).collect())
    }

    /// The deployment that the queue's state in Redis belongs to, if it is not this one.
    pub async fn other_owner(&self) -> Result<Option<OtherOwner>, Error> {
        self.cluster.id().await?;
        Ok(self.store.other_owner().await?)
    }

    /// Seeks. Only the active committer may, between its rounds; others use `Store::request_seek`.
    pub async fn apply(&self, scope: &Scope, target: SeekTarget) -> Result<Vec<Move>, Error> {
        self.carry_out(self.plan(scope, target, true).await?, None).await
    }

    /// Seeks, and takes the queue's state from another deployment, which must have stopped.
    pub async fn take_over(
        &self,
        other: &OtherOwner,
        scope: &Scope,
        target: SeekTarget,
    ) -> Result<Vec<Move>, Error> {
        let heartbeat = self.store.owners_last_heartbeat().await?;
        // A committer that was killed still has its lease.
        while self.store.has_committer().await? {
            sleep(POLL).await;
            if self.store.owners_last_heartbeat().await? != heartbeat {
                return refuse(format!(
                    "Redis is shared, and {other}; that deployment is running, so stop it first, or give this one its own redis.prefix"
                ));
            }
        }
        self.carry_out(self.plan(scope, target, false).await?, Some(other)).await
    }

    async fn carry_out(
        &self,
        mut plans: Vec<Planned>,
        old_owner: Option<&OtherOwner>,
    ) -> Result<Vec<Move>, Error> {
        let queue = self.queue;
        let commit = |Planned { effect, metadata, .. }: &Planned| {
            let metadata = encode_metadata(metadata).into_bytes();
            (effect.partition.clone(), GroupOffset { offset: effect.to, metadata })
        };
        // Kafka first: if this ends here, the next round finds the higher generation and follows.
        let failed = self.cluster.commit(&queue.group, plans.iter().map(commit).collect()).await?;
        plans.retain(|plan| !failed.contains_key(&plan.effect.partition));
        if let Some(other) = old_owner.filter(|_| !plans.is_empty())
            && !self.store.replace_owner(other, None).await?
        {
            return refuse(format!(
                "the offsets of group {} have moved, but the other deployment has started again and keeps the queue; stop it, and seek again",
                queue.group
            ));
        }
        let opening = |plan: &Planned| PartitionOpening {
            partition: plan.effect.partition.clone(),
            replaces: plan.replaces,
            cursors: Cursors::open(&plan.metadata.unfinished, &queue.cursor_rules(), new_token()),
            after_loss: false,
        };
        if !plans.is_empty() {
            self.store.open(&plans.iter().map(opening).collect::<Vec<_>>()).await?;
        }
        match failed.into_iter().next() {
            None => Ok(plans.into_iter().map(|plan| plan.effect).collect()),
            Some((_, error)) if plans.is_empty() => Err(error.into()),
            Some((partition, error)) => Err(Error::Refused(format!(
                "{} partitions have moved, but not {partition}, so seek again: {error}",
                plans.len()
            ))),
        }
    }

    /// `is_ours` says whether what Redis has is this deployment's.
    async fn plan(
        &self,
        scope: &Scope,
        target: SeekTarget,
        is_ours: bool,
    ) -> Result<Vec<Planned>, Error> {
        let (queue, cluster, scope) = (self.queue, self.cluster, resolve_scope(self.queue, scope)?);
        let mut catalog = cluster.sources(queue).await?;
        // Redriven messages are not part of the topics' history, so their topic has to be named.
        catalog.partitions.retain(|partition, _| {
            scope.covers(partition)
                && (scope.topic.is_some() || *partition.topic != queue.redrive_topic)
        });
        let partitions = catalog.list();
        if partitions.is_empty() {
            return Err(unknown_scope(queue, &scope));
        }
        self.require_empty_group().await?;
        let commits = cluster.committed(&queue.group, &partitions).await?;
        let progress = self.store.progress().await?.into_iter().filter(|_| is_ours);
        let stored: BTreeMap<_, _> = progress.map(|of| (of.partition, of.unfinished)).collect();
        let starts = cluster.offsets(&partitions, Bound::Start).await?;
        // Before the search by time, so that a record that arrives between the two is not skipped.
        let ends = cluster.offsets(&partitions, Bound::StableEnd).await?;
        let timed = match target {
            SeekTarget::Time(time) => {
                let millis = i64::try_from(time.0).unwrap_or(i64::MAX);
                cluster.offsets(&partitions, Bound::Time(millis)).await?
            }
            _ => BTreeMap::new(),
        };

        let plan = |(partition, topic_id): (Partition, _)| {
            let (Some(&start), Some(&end)) = (starts.get(&partition), ends.get(&partition)) else {
                return refuse(format!("the leader of {partition} did not answer; try again"));
            };
            let to = match target {
                SeekTarget::Earliest => start,
                SeekTarget::Latest => end,
                SeekTarget::Time(_) => timed.get(&partition).copied().unwrap_or(end),
                SeekTarget::Offset(offset) if (start..=end).contains(&offset) => offset,
                SeekTarget::Offset(offset) => {
                    return refuse(format!(
                        "{partition} has no offset {offset}; choose one from {start} to {end}, or another partition"
                    ));
                }
            };
            let (commit, stored) = (commits.get(&partition), stored.get(&partition));
            let metadata = commit.and_then(|commit| {
                let metadata = decode_metadata(&commit.metadata).ok()??;
                (metadata.unfinished.commit() == commit.offset).then_some(metadata)
            });
            if let Some(metadata) =
                metadata.as_ref().filter(|metadata| metadata.queue != queue.name)
            {
                return refuse(format!(
                    "group {} belongs to the queue {}; set queues.{}.group to another",
                    queue.group, metadata.queue, queue.name
                ));
            }
            let ours =
                stored.into_iter().chain(metadata.as_ref().map(|metadata| &metadata.unfinished));
            let newest =
                ours.max_by_key(|unfinished| (unfinished.generation, unfinished.position()));
            let generation = newest.map_or(0, |newest| newest.generation + 1);
            let known = newest.filter(|newest| !newest.topic_id.contradicts(topic_id));
            // Without a commit, what Redis has is of another group.
            let reached =
                commit.map(|of| of.offset.max(known.map_or(0, UnfinishedOffsets::position)));
            if let Some(reached) = reached.filter(|&reached| to < reached && reached <= end)
                && queue.delivery == Delivery::ExactlyOnce
            {
                return refuse(format!(
                    "{partition} cannot go back from {reached} to {to}: under exactly-once, what is below the commit counts as done; to run it again, use a queue with another group"
                ));
            }
            let left = match commit {
                // Another consumer's commit, which the committer will honour.
                Some(commit) if metadata.is_none() => Some(Offsets::from_start(commit.offset)),
                _ => known.map(|known| Offsets::union(&known.by_cursor)),
            };
            Ok(Planned {
                effect: effect(partition, left, start, to),
                metadata: CommitMetadata {
                    // The committer's next round knows better.
                    awaits_offsets: queue.start == Start::Committed,
                    unpaused_at: metadata
                        .as_ref()
                        .map_or(Timestamp(0), |metadata| metadata.unpaused_at),
                    ..CommitMetadata::new(
                        &queue.name,
                        UnfinishedOffsets::at(to, generation, topic_id),
                    )
                },
                replaces: stored.map(|stored| stored.generation),
            })
        };
        catalog.partitions.into_iter().map(plan).collect()
    }

    pub async fn require_empty_group(&self) -> Result<(), Error> {
        let group = &self.queue.group;
        // Where the broker cannot say, it still refuses the commit.
        match self.cluster.members(group).await.unwrap_or_default().first() {
            None => Ok(()),
            Some(member) => refuse(format!(
                "group {group} has members, such as {member}, and its offsets are theirs; stop them first"
            )),
        }
    }
}

/// `left` is what is unfinished, if the group has ever read the partition.
fn effect(partition: Partition, left: Option<Offsets>, start: Offset, to: Offset) -> Move {
    let from = left.as_ref().and_then(Offsets::first);
    let mut left = left.unwrap_or_else(|| Offsets::from_start(start));
    left.remove_below(start);
    let skipped = left.count_below(to);
    let untouched = left.last_start().unwrap_or(to).max(to);
    let repeated = untouched.abs_diff(to) - (left.count_below(untouched) - skipped);
    Move { partition, from, to, skipped, repeated }
}

fn refuse<T>(why: String) -> Result<T, Error> {
    Err(Error::Refused(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_effect_counts_what_is_skipped_and_what_runs_again() {
        let counts = |start, to| {
            let left = Offsets::from(vec![10..12, 50..Offset::MAX]);
            let effect = effect(Partition::new("t", 0), Some(left), start, to);
            (effect.skipped, effect.repeated)
        };
        assert_eq!(counts(0, 0), (0, 48));
        assert_eq!(counts(0, 11), (1, 38));
        assert_eq!(counts(0, 60), (12, 0));
        assert_eq!(counts(55, 60), (5, 0));
    }
}
