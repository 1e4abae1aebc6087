//! Seeking: what it would do, and doing it as the committer.

use std::collections::BTreeMap;
use std::time::Duration;

use offramp_core::{
    Cursors, Delivery, Mark, Offset, Offsets, Partition, Scope, Standing, Start, Timestamp,
};
use offramp_kafka::{Bound, GroupOffset};
use offramp_protocol::{Move, SeekTarget, decode_mark, encode_mark};
use offramp_store::{Opening, OtherOwner, new_token};
use tokio::time::sleep;

use crate::{Admin, Error};

const POLL: Duration = Duration::from_millis(100);

/// One partition's part of a seek.
struct Planned {
    effect: Move,
    mark: Mark,
    /// The generation in Redis.
    replaces: Option<u32>,
}

impl Admin {
    /// What a seek would do now, or why it would be refused.
    pub async fn preview_seek(
        &self,
        scope: &Scope,
        target: SeekTarget,
    ) -> Result<Vec<Move>, Error> {
        let is_ours = self.other_owner().await?.is_none();
        let plans = self.plan_seek(scope, target, is_ours).await?;
        Ok(plans.into_iter().map(|plan| plan.effect).collect())
    }

    /// The deployment that the queue's state in Redis belongs to, if it is not this one.
    pub async fn other_owner(&self) -> Result<Option<OtherOwner>, Error> {
        self.cluster.id().await?;
        self.redis(self.store.other_owner().await)
    }

    /// Seeks. Only the active committer may, between its rounds; others use `Store::request_seek`.
    pub async fn apply_seek(&self, scope: &Scope, target: SeekTarget) -> Result<Vec<Move>, Error> {
        self.carry_out(self.plan_seek(scope, target, true).await?, None).await
    }

    /// Seeks, and takes the queue's state from another deployment, which must have stopped.
    pub async fn take_over_with_seek(
        &self,
        other: &OtherOwner,
        scope: &Scope,
        target: SeekTarget,
    ) -> Result<Vec<Move>, Error> {
        let heartbeat = self.redis(self.store.owners_last_heartbeat().await)?;
        // A committer that was killed still has its lease.
        while self.redis(self.store.has_committer().await)? {
            sleep(POLL).await;
            if self.redis(self.store.owners_last_heartbeat().await)? != heartbeat {
                return refuse(format!(
                    "Redis is shared, and {other}; that deployment is running, so stop it first, or give this one its own redis.prefix"
                ));
            }
        }
        self.carry_out(self.plan_seek(scope, target, false).await?, Some(other)).await
    }

    async fn carry_out(
        &self,
        mut plans: Vec<Planned>,
        old_owner: Option<&OtherOwner>,
    ) -> Result<Vec<Move>, Error> {
        let queue = &self.queue;
        let commit = |Planned { effect, mark, .. }: &Planned| {
            let metadata = encode_mark(mark).into_bytes();
            (effect.partition.clone(), GroupOffset { offset: effect.to, metadata })
        };
        // Kafka first: if this ends here, the next round finds the higher generation and follows.
        let failed = self.cluster.commit(&queue.group, plans.iter().map(commit).collect()).await?;
        plans.retain(|plan| !failed.contains_key(&plan.effect.partition));
        if let Some(other) = old_owner.filter(|_| !plans.is_empty())
            && !self.redis(self.store.replace_owner(other, None).await)?
        {
            return refuse(format!(
                "the offsets of group {} have moved, but the other deployment has started again and keeps the queue; stop it, and seek again",
                queue.group
            ));
        }
        let opening = |plan: &Planned| Opening {
            partition: plan.effect.partition.clone(),
            replaces: plan.replaces,
            cursors: Cursors::open(&plan.mark.standing, &queue.labelling(), new_token()),
            after_loss: false,
        };
        if !plans.is_empty() {
            self.redis(self.store.open(&plans.iter().map(opening).collect::<Vec<_>>()).await)?;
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
    async fn plan_seek(
        &self,
        scope: &Scope,
        target: SeekTarget,
        is_ours: bool,
    ) -> Result<Vec<Planned>, Error> {
        let (queue, cluster, scope) = (&self.queue, &self.cluster, self.resolve(scope)?);
        let mut catalog = cluster.sources(queue).await?;
        // Redriven messages are not part of the topics' history, so their topic has to be named.
        catalog.partitions.retain(|partition, _| {
            scope.covers(partition)
                && (scope.topic.is_some() || *partition.topic != queue.redrive_topic)
        });
        let partitions = catalog.list();
        if partitions.is_empty() {
            return Err(self.no_such(&scope));
        }
        self.require_empty_group().await?;
        let commits = cluster.committed(&queue.group, &partitions).await?;
        let progress = self.redis(self.store.progress().await)?.into_iter().filter(|_| is_ours);
        let stored: BTreeMap<_, _> = progress.map(|of| (of.partition, of.standing)).collect();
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
            let mark = commit.and_then(|commit| {
                let mark = decode_mark(&commit.metadata).ok()??;
                (mark.standing.commit() == commit.offset).then_some(mark)
            });
            if let Some(mark) = mark.as_ref().filter(|mark| mark.queue != queue.name) {
                return refuse(format!(
                    "group {} belongs to the queue {}; set queues.{}.group to another",
                    queue.group, mark.queue, queue.name
                ));
            }
            let ours = stored.into_iter().chain(mark.as_ref().map(|mark| &mark.standing));
            let newest = ours.max_by_key(|standing| (standing.generation, standing.position()));
            let generation = newest.map_or(0, |newest| newest.generation + 1);
            let known = newest.filter(|newest| !newest.topic_id.contradicts(topic_id));
            // Without a commit, what Redis has is of another group.
            let reached = commit.map(|of| of.offset.max(known.map_or(0, Standing::position)));
            if let Some(reached) = reached.filter(|&reached| to < reached && reached <= end)
                && queue.delivery == Delivery::ExactlyOnce
            {
                return refuse(format!(
                    "{partition} cannot go back from {reached} to {to}: under exactly-once, what is below the commit counts as done; to run it again, use a queue with another group"
                ));
            }
            let left = match commit {
                // Another consumer's commit, which the committer will honour.
                Some(commit) if mark.is_none() => Some(Offsets::from_start(commit.offset)),
                _ => known.map(|known| Offsets::union(&known.left)),
            };
            Ok(Planned {
                effect: effect(partition, left, start, to),
                mark: Mark {
                    // The committer's next round knows better.
                    awaits_offsets: queue.start == Start::Committed,
                    unpaused_at: mark.as_ref().map_or(Timestamp(0), |mark| mark.unpaused_at),
                    ..Mark::new(&queue.name, Standing::at(to, generation, topic_id))
                },
                replaces: stored.map(|stored| stored.generation),
            })
        };
        catalog.partitions.into_iter().map(plan).collect()
    }

    pub(crate) async fn require_empty_group(&self) -> Result<(), Error> {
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
