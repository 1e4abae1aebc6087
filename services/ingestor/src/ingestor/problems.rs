//! Handles what keeps the ingestor from reading a partition, such as retention that has overtaken
//! it, a truncated log or a full Redis, and reports it for `offramp status`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use offramp_core::{Offset, Partition};
use offramp_kafka::Bound;
use offramp_protocol::{Code, Problem};
use tokio::time::Instant;
use tracing::warn;

use super::IngestorService;

/// How long a full Redis is reported after it last refused a batch.
const REDIS_FULL_SHOWN_FOR: Duration = Duration::from_secs(3);
const MAX_PROBLEMS_SHOWN: usize = 10;

#[derive(Default)]
pub(super) struct ReadProblems {
    /// When Redis last refused a batch.
    pub redis_full: Option<Instant>,
    /// The partitions whose next offset to read was just found not to be in their log.
    pub out_of_range: Vec<Partition>,
    /// Offsets that were read, and that a new leader has since taken out of its log.
    pub replaced: Vec<(Partition, Range<Offset>)>,
    failing: BTreeMap<Partition, String>,
}

impl ReadProblems {
    pub fn fail(&mut self, partition: &Partition, why: String) {
        if self.failing.insert(partition.clone(), why).is_none() {
            warn!("cannot read {partition}: {}", self.failing[partition]);
        }
    }

    pub fn clear(&mut self, partition: &Partition) {
        self.failing.remove(partition);
    }

    pub fn is_empty(&self) -> bool {
        self.failing.is_empty() && self.redis_full.is_none()
    }

    pub fn has(&self, partition: &Partition) -> bool {
        self.failing.contains_key(partition)
    }
}

impl IngestorService<'_> {
    /// Moves cursors (the offsets still to be staged) that retention has overtaken to the start of
    /// the log. A cursor past the end of the log is for the committer to repair, and is only tried
    /// again at the next check.
    pub(super) async fn recover(&mut self) {
        let due = std::mem::take(&mut self.problems.out_of_range);
        if due.is_empty() {
            return;
        }
        self.report_replaced().await;
        let asked =
            self.cx.stop.run_until_cancelled(self.cluster.offsets(&due, Bound::Start)).await;
        let starts = asked.and_then(Result::ok).unwrap_or_default();
        for partition in due {
            let (Some(ingest), Some(&start)) =
                (self.ingests.get_mut(&partition), starts.get(&partition))
            else {
                continue;
            };
            let (from, lost) = (ingest.cursors.slowest(), ingest.cursors.skip_to(start));
            if lost == 0 {
                continue;
            }
            ingest.moved = true;
            self.touched.insert(partition.clone());
            let message = format!(
                "Kafka deleted {lost} records of {partition}, from offset {from} to {}, before \
                 they were read",
                start - 1
            );
            let remedy = "they are gone; raise the topic's retention, or add workers so that the \
                queue keeps up";
            warn!("{message}");
            let notice = Problem::new(Code::RetentionLoss, self.store.now(), message, remedy);
            self.redis.observe(self.store.notify(&notice.at(&partition, from)).await);
        }
    }

    /// Reports the offsets that a new leader has replaced. They are not read again, because that
    /// would repeat whatever else has run since, which is for an operator to decide.
    async fn report_replaced(&mut self) {
        for (partition, Range { start, end }) in std::mem::take(&mut self.problems.replaced) {
            if start >= end {
                continue;
            }
            let message = format!(
                "a new leader cut {partition} back to offset {start}, so what it now has below \
                 offset {end} may not have run"
            );
            let remedy = format!(
                "seek that partition to offset {start} to run it; turn \
                 unclean.leader.election.enable off to prevent this"
            );
            warn!("{message}");
            let notice = Problem::new(Code::TopicRecreated, self.store.now(), message, remedy);
            self.redis.observe(self.store.notify(&notice.at(&partition, start)).await);
        }
    }

    pub(super) fn report(&mut self) {
        let (now, mut problems) = (self.store.now(), Vec::new());
        self.problems.redis_full.take_if(|when| when.elapsed() >= REDIS_FULL_SHOWN_FOR);
        if self.problems.redis_full.is_some() {
            let message =
                "Redis has reached maxmemory, so staging waits while the workers drain it";
            problems.push(Problem::new(
                Code::RedisFull,
                now,
                message,
                "raise Redis's maxmemory, or lower max_staged and max_parked",
            ));
        }
        if let Some(refusal) = &self.assignment.borrow().refusal {
            let remedy = format!(
                "let Offramp's Kafka user read group {}, and let nothing else join it",
                self.queue.ingest_group
            );
            problems.push(Problem::new(Code::ReadFailing, now, refusal, remedy));
        }
        self.problems.failing.retain(|partition, _| self.ingests.contains_key(partition));
        for (partition, why) in self.problems.failing.iter().take(MAX_PROBLEMS_SHOWN) {
            let remedy = "check that the topic exists, and that Offramp's Kafka user may read it";
            let problem = Problem::new(
                Code::ReadFailing,
                now,
                format!("cannot read {partition}: {why}"),
                remedy,
            );
            problems.push(problem.in_partition(partition));
        }
        self.presence.report(&[Code::RedisFull, Code::ReadFailing], problems);
    }
}
