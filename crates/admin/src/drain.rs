//! Finishing the gaps above the commit, so that a plain consumer can take over.
//!
//! A plain consumer knows one offset for each partition. So the queue is stopped, the point is found
//! from which nothing has been touched, and only what is left below that boundary runs.

use std::collections::BTreeMap;
use std::time::Duration;

use offramp_core::{
    DrainBoundary, MessageDetails, MessageView, Offset, Offsets, Partition, Progress,
};
use offramp_protocol::Code;
use offramp_store::Overview;
use tokio::time::{Instant, sleep};

use crate::{Admin, Error, MessageAddress, OnProgress, Task, TaskProgress, describe};

const POLL: Duration = Duration::from_millis(50);
/// How long nothing must finish before parked messages count as being in the way. It is longer
/// while gaps are unread, since they may only be waiting for an ingestor to join its group.
const STALL: Duration = Duration::from_secs(3);
const UNREAD_STALL: Duration = Duration::from_secs(30);
const LISTED: usize = 20;

/// How a drain ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Drained {
    /// The queue is paused. Everything below these commits is finished, and nothing above them.
    At(BTreeMap<Partition, Offset>),
    /// So many parked messages are in the way, of which these are the first, each with its story.
    /// The queue goes on running the gaps, and nothing else.
    Blocked { total: u64, first: Vec<(MessageAddress, String)> },
}

impl Admin {
    /// Waits for the queue's services to do the work. Safe to interrupt and to repeat.
    pub async fn drain(&self, report: OnProgress<'_>) -> Result<Drained, Error> {
        self.identify_cluster().await;
        self.name_server(self.seeker().require_empty_group().await)?;
        // A dead letter may finish a message above the boundary, so it is looked for again.
        loop {
            let redis = self.halt(report).await?;
            let boundary = self.boundary(&redis).await?;
            if gaps(&redis, &boundary) == Some(0) {
                self.await_commits(&boundary, report).await?;
                return Ok(Drained::At(boundary));
            }
            if let Some(blocked) = self.fill(&boundary, report).await? {
                return Ok(blocked);
            }
        }
    }

    /// Stops everything, and gives the queue once nothing runs and its progress is up to date.
    async fn halt(&self, report: OnProgress<'_>) -> Result<Overview, Error> {
        let (nothing, task) = (DrainBoundary::new(), Task::AwaitingCalls);
        let is_quiet = |redis: &Overview| {
            let dead_lettering: u64 =
                redis.live.summary.priorities.iter().map(|of| of.dead_lettering).sum();
            redis.claims.is_empty() && redis.live.inbox == 0 && dead_lettering == 0
        };
        self.redis(self.store.stop_at(&nothing, true).await)?;
        let (began, mut total, mut was_quiet) = (self.store.now(), 0, false);
        self.redis(self.store.request_commit().await)?;
        loop {
            let redis = self.look(&nothing, true).await?;
            // Until the committer has looked at Kafka, the offsets may be about to move.
            if is_quiet(&redis) && redis.live.checked >= began {
                if std::mem::replace(&mut was_quiet, true) {
                    return Ok(redis);
                }
                self.redis(self.store.stop_at(&nothing, true).await)?;
            } else if !redis.claims.is_empty() {
                was_quiet = false;
            }
            let running = redis.claims.iter().map(|run| run.entries.len() as u64).sum();
            total = total.max(running);
            report(TaskProgress { task, done: total - running, total });
            sleep(POLL).await;
        }
    }

    async fn boundary(&self, redis: &Overview) -> Result<DrainBoundary, Error> {
        let kafka = self.kafka_view().await?;
        if let Some(problem) = kafka.catalog.missing_topics(&self.queue, redis.now).pop() {
            return Err(Error::Refused(problem.to_string()));
        }
        // The standing may have forgotten the highest finished messages.
        let touched = |of: &Progress| of.unfinished.furthest().max(of.newest_finished + 1);
        let furthest: BTreeMap<_, _> =
            redis.progress.iter().map(|of| (&of.partition, touched(of))).collect();
        let edge = |partition: &Partition| {
            // No plain consumer will read the redrive topic, so all of it has to run.
            let least = match *partition.topic == self.queue.redrive_topic {
                true => Some(*kafka.ends.get(partition)?),
                // At-most-once commits ahead of the work.
                false => kafka.committed.get(partition).copied(),
            };
            Some(least.max(furthest.get(partition).copied()).unwrap_or(0))
        };
        let of = |partition: Partition| match edge(&partition) {
            Some(edge) => Ok((partition, edge)),
            None => Err(Error::Refused(format!("the leader of {partition} did not answer"))),
        };
        kafka.catalog.list().into_iter().map(of).collect()
    }

    /// Runs what is below the boundary. `None` once that is finished.
    async fn fill(
        &self,
        boundary: &DrainBoundary,
        report: OnProgress<'_>,
    ) -> Result<Option<Drained>, Error> {
        self.redis(self.store.stop_at(boundary, false).await)?;
        let (mut total, mut last, mut since) = (0, None, Instant::now());
        loop {
            let redis = self.look(boundary, false).await?;
            let left = gaps(&redis, boundary);
            if std::mem::replace(&mut last, left) != left {
                since = Instant::now();
            }
            if let Some(left) = left {
                total = total.max(left);
                report(TaskProgress {
                    task: Task::FinishingEarlierMessages,
                    done: total - left,
                    total,
                });
                if left == 0 {
                    return Ok(None);
                }
            }
            let is_read = |(partition, edge): (_, &Offset)| {
                redis.cursors.get(partition).is_some_and(|cursors| cursors.slowest() >= *edge)
            };
            let stall = if boundary.iter().all(is_read) { STALL } else { UNREAD_STALL };
            let is_idle =
                redis.live.summary.priorities.iter().all(|of| of.runnable + of.dead_lettering == 0);
            if is_idle && redis.live.inbox == 0 && since.elapsed() >= stall {
                if let Some(blocked) = self.obstacles().await? {
                    return Ok(Some(blocked));
                }
                since = Instant::now();
            }
            sleep(POLL).await;
        }
    }

    async fn obstacles(&self) -> Result<Option<Drained>, Error> {
        let ((snapshot, _), now) = (self.redis(self.store.snapshot().await)?, self.store.now());
        let list = move |view: MessageView<'_>| {
            let tell = |(partition, message): (Partition, MessageDetails)| {
                let address = MessageAddress { partition, offset: message.offset };
                (address, describe(&message, false, now))
            };
            let mut parked = view.delayed_or_held();
            let first: Vec<_> = parked.by_ref().take(LISTED).map(tell).collect();
            let total = (first.len() + parked.count()) as u64;
            (total > 0).then_some(Drained::Blocked { total, first })
        };
        Ok(self.ask_scheduler(snapshot, list).await)
    }

    async fn await_commits(
        &self,
        boundary: &DrainBoundary,
        report: OnProgress<'_>,
    ) -> Result<(), Error> {
        let partitions: Vec<_> = boundary.keys().cloned().collect();
        loop {
            let commits = self.cluster.committed(&self.queue.group, &partitions).await?;
            let redis = self.look(&DrainBoundary::new(), true).await?;
            let is_there = |(partition, edge): &(&Partition, &Offset)| {
                commits.get(partition).is_some_and(|commit| commit.offset == **edge)
            };
            let (done, total) = (boundary.iter().filter(is_there).count(), boundary.len());
            if done == total {
                return Ok(());
            }
            let has_moved = |of: &Progress| {
                boundary.get(&of.partition).is_some_and(|edge| *edge != of.unfinished.position())
            };
            if redis.progress.iter().any(has_moved) {
                return Err(self.disturbed());
            }
            report(TaskProgress { task: Task::Committing, done: done as u64, total: total as u64 });
            sleep(POLL).await;
        }
    }

    /// The queue, unless the drain cannot go on.
    async fn look(&self, boundary: &DrainBoundary, paused: bool) -> Result<Overview, Error> {
        let redis = self.redis(self.store.overview().await)?;
        if redis.pauses.boundary.as_ref() != Some(boundary) || redis.live.paused != paused {
            return Err(self.disturbed());
        }
        let mut problems = redis.processes.iter().flat_map(|process| &process.problems);
        match problems.find(|problem| matches!(problem.code, Code::GroupInUse | Code::NoOffsets)) {
            Some(problem) => Err(Error::Refused(problem.to_string())),
            None => Ok(redis),
        }
    }

    fn disturbed(&self) -> Error {
        Error::Refused(format!(
            "the queue {} is not drained: it was paused, resumed or moved meanwhile, or Redis lost its state; drain it again",
            self.queue.name
        ))
    }
}

/// How many offsets below the boundary may be unfinished; `None` while a partition is not open.
fn gaps(redis: &Overview, boundary: &DrainBoundary) -> Option<u64> {
    let left: BTreeMap<_, _> =
        redis.progress.iter().map(|of| (&of.partition, &of.unfinished.by_cursor)).collect();
    let below = |(partition, edge): (_, &Offset)| {
        Some(Offsets::union(*left.get(partition)?).count_below(*edge))
    };
    boundary.iter().map(below).sum()
}
