//! One round of the committer, which runs about once a second while there is work.
//!
//! A round reads the group's commits from Kafka and the unfinished offsets from Redis, and has
//! [`reconcile`] pick a step for each partition. It then commits, and opens the partitions that are
//! new, were moved by a seek, or have lost their state in Redis.
//!
//! A generation is a partition's life between two seeks, or re-creations of its topic.

use std::collections::BTreeMap;
use std::time::Duration;

use offramp_core::{
    CommitStep, Cursors, GroupFacts, Offset, OpenCause, Partition, PartitionFacts, PartitionLog,
    StartPolicy, TopicId, reconcile,
};
use offramp_kafka::{Bound, Catalog, GroupOffset};
use offramp_protocol::{Code, METADATA_LIMIT, Problem, encode_metadata};
use offramp_store::{PartitionOpening, RoundStart, new_token};
use tokio::time::Instant;
use tracing::warn;

use crate::ends::LogEnds;
use crate::metadata_builder::MetadataBuilder;
use crate::retired::{self, RetiredPartitions};
use crate::views::OffsetViews;

use crate::traces::Traces;
use crate::{CommitterService, confirmed, notices};

/// The kinds of problem that a round finds.
pub(crate) const PROBLEMS: &[Code] = &[
    Code::KafkaDown,
    Code::KafkaDenied,
    Code::GroupInUse,
    Code::TopicMissing,
    Code::NoOffsets,
    Code::CommitFailing,
];
/// How often unchanged offsets are committed again. Kafka otherwise expires them, by default after
/// a week.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(600);
/// How long the topics that match a pattern are cached. Matching lists every topic of the cluster.
const PATTERN_REFRESH: Duration = Duration::from_secs(5);
/// The most partitions that are reported one by one as having no offset.
const MAX_PROBLEMS_SHOWN: usize = 10;

pub(crate) struct Rounds<'a> {
    committer: &'a CommitterService,
    catalog: Option<(Catalog, Instant)>,
    starts: StartPolicy,
    ends: LogEnds,
    retired: RetiredPartitions,
    /// The group may have members, so each round asks for them. Once it is known to be empty that
    /// is unnecessary, because a new member would make the next commit fail.
    expects_members: bool,
    metadata_limit: usize,
    next_recommit: Instant,
    problems: Vec<Problem>,
    traces: Traces,
    /// The last round found Kafka and Redis to agree on every partition.
    agreed: bool,
    /// Set by a round after which no partition's state in Redis is older than its commit.
    compared: Option<RoundStart>,
}

type Steps = BTreeMap<Partition, CommitStep>;

/// Why a round was cut short.
pub(crate) enum RoundError {
    Kafka(offramp_kafka::Error),
    Redis(offramp_store::Error),
    Problem(Box<Problem>),
}

impl From<offramp_kafka::Error> for RoundError {
    fn from(error: offramp_kafka::Error) -> Self {
        Self::Kafka(error)
    }
}

impl From<offramp_store::Error> for RoundError {
    fn from(error: offramp_store::Error) -> Self {
        Self::Redis(error)
    }
}

impl From<Problem> for RoundError {
    fn from(problem: Problem) -> Self {
        Self::Problem(Box::new(problem))
    }
}

impl<'a> Rounds<'a> {
    pub fn new(committer: &'a CommitterService) -> Self {
        Self {
            committer,
            catalog: None,
            starts: StartPolicy::new(committer.queue.start, &committer.queue.redrive_topic),
            ends: LogEnds::default(),
            retired: RetiredPartitions::default(),
            expects_members: true,
            metadata_limit: METADATA_LIMIT,
            next_recommit: Instant::now(),
            problems: Vec::new(),
            traces: Traces::new(&committer.cx),
            agreed: false,
            compared: None,
        }
    }

    /// Whether the last round had nothing to do and found no problem.
    pub fn is_settled(&self) -> bool {
        self.agreed && self.problems.is_empty() && !self.retired.has_absent()
    }

    pub async fn run(&mut self) {
        let CommitterService { store, queue, presence, redis, kafka, metrics, .. } = self.committer;
        let (began, known) = (store.now(), std::mem::take(&mut self.problems));
        let result = self.round().await;
        metrics.round.observe(store.now().since(began));
        metrics.round_failures.inc_by(result.is_err().into());
        let succeeded = result.is_ok();
        match result {
            Ok(()) => {}
            Err(RoundError::Redis(error)) => return redis.failed(&error),
            Err(RoundError::Problem(problem)) => self.problems.push(*problem),
            Err(RoundError::Kafka(error)) => {
                if let offramp_kafka::Error::Unreachable { .. }
                | offramp_kafka::Error::Denied { .. } = error
                {
                    kafka.failed(&error);
                }
                self.problems.push(notices::kafka_failure(queue, &error, began));
            }
        }
        let is_new =
            |problem: &&Problem| !known.iter().any(|old| old.subject() == problem.subject());
        for problem in self
            .problems
            .iter()
            .filter(is_new)
            .filter(|problem| !matches!(problem.code, Code::KafkaDown | Code::KafkaDenied))
        {
            warn!("{problem}");
        }
        presence.report(PROBLEMS, self.problems.clone());
        // If the group has other consumers, they handle the same records, so the workers are
        // halted.
        let must_halt = self.problems.iter().any(|problem| problem.code == Code::GroupInUse);
        let halt = (must_halt || (succeeded && presence.leads())).then_some(must_halt);
        self.expects_members = halt.unwrap_or(self.expects_members);
        redis.observe(store.record_check(began, halt, self.compared.as_ref()).await);
    }

    async fn round(&mut self) -> Result<(), RoundError> {
        let CommitterService { store, queue, cluster, kafka, presence, .. } = self.committer;
        let began = Instant::now();
        (self.agreed, self.compared) = (false, None);
        let catalog = self.catalog().await?;
        cluster.id().await?;
        let start = store.begin_round().await?;
        self.problems.extend(catalog.missing_topics(queue, store.now()));
        let mut views = self.views(&catalog).await?;
        if self.retired.update(self.committer, &catalog, &views).await? {
            views = self.views(&catalog).await?;
        }
        self.starts.update(GroupFacts {
            partitions: &catalog.partitions.keys().cloned().collect(),
            hidden_topics: &catalog.hidden().map(str::to_owned).collect(),
            commits: &views.commits,
            has_stored_state: !views.stored.is_empty(),
        });
        let mut steps = self.plan(&catalog, &views).await?;
        kafka.ok();
        if !presence.leads() {
            return Ok(());
        }

        let opens = steps.values().any(|step| matches!(step, CommitStep::Open(..)));
        if opens || !views.stored.is_empty() {
            let topics = catalog.topics().into_iter();
            store.record_owner(topics.filter(|of| *of != queue.redrive_topic).collect()).await?;
        }
        let awaits_offsets = self.starts.awaits_offsets();
        let metadata_builder =
            MetadataBuilder::new(self.committer, &start, &views, awaits_offsets).await?;
        let is_compared = |partition: &Partition| {
            steps.get(partition) != Some(&CommitStep::Wait)
                && catalog.hidden().all(|topic| topic != &*partition.topic)
        };
        let compared = views.stored.keys().all(is_compared).then(|| start.clone());
        // A partition that must be reopened still has its old state in Redis, so the server counts
        // as compared only once the steps below have succeeded.
        let reopens =
            views.stored.keys().any(|of| matches!(steps.get(of), Some(CommitStep::Open(..))));
        self.compared = compared.clone().filter(|_| !reopens);
        confirmed::number_new_generations_by_time(queue, &mut steps, store.now());
        let recommit = began >= self.next_recommit;
        let nothing_to_do = steps.values().all(|step| *step == CommitStep::Nothing);
        if self.apply_steps(steps, &views, &metadata_builder, recommit).await? {
            (self.agreed, self.compared) = (nothing_to_do, compared);
            if recommit {
                self.next_recommit = began + RECOMMIT_INTERVAL;
            }
        }
        retired::drop_uncommitted(self.committer, &catalog, &views).await?;
        self.retired.remove_deleted(self.committer, &mut self.ends).await
    }

    /// Picks a step for each partition. It fails if another queue or consumer uses the group.
    async fn plan(&mut self, catalog: &Catalog, views: &OffsetViews) -> Result<Steps, RoundError> {
        let CommitterService { store, queue, cluster, .. } = self.committer;
        let partitions = self.partitions(catalog);
        let ends = self.ends.read(self.committer, &partitions, views).await?;
        let mut steps = self.steps(&partitions, views, &ends, None);
        if let Some(CommitStep::Taken(other)) =
            steps.values().find(|step| matches!(step, CommitStep::Taken(_)))
        {
            return Err(notices::group_taken(queue, other, store.now()).into());
        }
        let may_open =
            steps.values().any(|step| matches!(step, CommitStep::Open(..) | CommitStep::NoOffsets));
        if may_open || self.expects_members {
            // If the broker cannot list the members, the round goes on. The commit that precedes
            // each opening will fail if there are any.
            let members = cluster.members(&queue.group).await.unwrap_or_default();
            if !members.is_empty() {
                return Err(notices::group_in_use(queue, &members, store.now()).into());
            }
        }
        if may_open {
            let list = Vec::from_iter(partitions.keys().cloned());
            let log_starts = cluster.offsets(&list, Bound::Start).await?;
            // The commits are read again, and a partition whose commit has changed waits for the
            // next round. A consumer may have committed just before leaving the group, or another
            // committer may have taken over while this one was frozen.
            let again = self.views(catalog).await?;
            steps = self.steps(&partitions, views, &ends, Some(&log_starts));
            for (partition, step) in &mut steps {
                if again.commits.get(partition) != views.commits.get(partition) {
                    *step = CommitStep::Wait;
                }
            }
        }
        let mut refused = steps.iter().filter(|(_, step)| **step == CommitStep::NoOffsets);
        if self.starts.is_unknown_group() {
            self.problems.extend(refused.next().map(|_| notices::no_offsets(queue, store.now())));
        } else {
            let problem = |(partition, _)| notices::no_offset(queue, partition, store.now());
            self.problems.extend(refused.take(MAX_PROBLEMS_SHOWN).map(problem));
        }
        Ok(steps)
    }

    /// The partitions whose offsets are committed: the queue's own, and the retired ones that
    /// exist.
    fn partitions(&self, catalog: &Catalog) -> BTreeMap<Partition, TopicId> {
        self.retired.kept.clone().into_iter().chain(catalog.partitions.clone()).collect()
    }

    async fn views(&self, catalog: &Catalog) -> Result<OffsetViews, RoundError> {
        let partitions = Vec::from_iter(self.partitions(catalog).into_keys());
        OffsetViews::read(self.committer, &partitions, self.metadata_limit).await
    }

    async fn catalog(&mut self) -> Result<Catalog, RoundError> {
        let CommitterService { queue, cluster, .. } = self.committer;
        match &self.catalog {
            Some((catalog, read))
                if queue.topics.has_patterns() && read.elapsed() < PATTERN_REFRESH =>
            {
                Ok(catalog.clone())
            }
            _ => Ok(self.catalog.insert((cluster.sources(queue).await?, Instant::now())).0.clone()),
        }
    }

    /// Calls [`reconcile`] for each partition. `log_starts` is needed only to open a partition, so
    /// most rounds save that request and pass `None`.
    fn steps(
        &self,
        partitions: &BTreeMap<Partition, TopicId>,
        views: &OffsetViews,
        ends: &BTreeMap<Partition, Offset>,
        log_starts: Option<&BTreeMap<Partition, Offset>>,
    ) -> Steps {
        let step = |(partition, &topic_id): (&Partition, _)| {
            let start = log_starts.map_or(Some(&0), |starts| starts.get(partition)).copied();
            let end = start.and(ends.get(partition).copied());
            let log = PartitionLog { topic_id, start: start.unwrap_or(0), end };
            let found = PartitionFacts {
                stored: views.stored.get(partition),
                commit: views.commits.get(partition),
                log,
            };
            match reconcile(&self.committer.queue.name, self.starts.start_of(partition, log), found)
            {
                // Another queue may commit for a topic that this queue no longer reads.
                CommitStep::Taken(_) if self.retired.kept.contains_key(partition) => None,
                step => Some((partition.clone(), step)),
            }
        };
        partitions.iter().filter_map(step).collect()
    }

    /// Commits to Kafka and then opens partitions in Redis. Returns whether every step was carried
    /// out.
    async fn apply_steps(
        &mut self,
        steps: Steps,
        views: &OffsetViews,
        metadata_builder: &MetadataBuilder<'_>,
        recommit: bool,
    ) -> Result<bool, RoundError> {
        let CommitterService { store, queue, cluster, .. } = self.committer;
        let commit = |(partition, step): (&Partition, &CommitStep)| {
            let unfinished = match step {
                CommitStep::Commit(unfinished) | CommitStep::Open(unfinished, _) => unfinished,
                CommitStep::Nothing if recommit || metadata_builder.is_outdated(partition) => {
                    views.stored.get(partition)?
                }
                _ => return None,
            };
            let metadata =
                encode_metadata(&metadata_builder.build(partition, unfinished)).into_bytes();
            Some((partition.clone(), GroupOffset { offset: unfinished.commit(), metadata }))
        };
        let failed =
            cluster.commit(&queue.group, steps.iter().filter_map(commit).collect()).await?;

        // The commits are stored before any partition is opened, because a worker must know where a
        // generation began by the time it gets that generation's first message.
        store.confirm(&confirmed::after_steps(&steps, &views.stored, &failed)).await?;

        let (mut openings, mut causes, mut positions) =
            (Vec::new(), Vec::<(_, OpenCause, _)>::new(), BTreeMap::new());
        for (partition, step) in
            steps.into_iter().filter(|(partition, _)| !failed.contains_key(partition))
        {
            let stored = views.stored.get(&partition);
            if let CommitStep::Open(unfinished, cause) = step {
                let cursors = Cursors::open(&unfinished, &queue.cursor_rules(), new_token());
                causes.push((partition.clone(), cause, unfinished));
                openings.push(PartitionOpening {
                    partition,
                    replaces: stored.map(|stored| stored.generation),
                    cursors,
                    after_loss: cause == OpenCause::StateLost,
                });
            } else if let (Some(stored), CommitStep::Nothing | CommitStep::Commit(_)) =
                (stored, step)
            {
                positions.insert(partition, stored.position());
            }
        }
        let opened = if openings.is_empty() { 0 } else { store.open(&openings).await? };
        if opened > 0 {
            for notice in notices::opened(queue, &causes, store.now()) {
                store.notify(&notice).await?;
            }
        }
        store.post_events(&views.new_commits(positions.keys())).await?;
        self.traces.commit(store, &queue.group, &positions).await?;
        match failed.into_values().next() {
            Some(offramp_kafka::Error::MetadataTooLarge) if self.metadata_limit > 64 => {
                self.metadata_limit /= 2;
                Ok(false)
            }
            Some(error) => Err(error.into()),
            None => Ok(opened == openings.len()),
        }
    }
}
