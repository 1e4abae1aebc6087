//! One round: compare Kafka with Redis, commit, and open what needs opening.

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

use crate::ends::Ends;
use crate::metadata_builder::MetadataBuilder;
use crate::retired::{self, Retired};
use crate::views::OffsetViews;

use crate::traces::Traces;
use crate::{Committer, confirmed, notices};

/// The kinds of problem that a round finds.
pub(crate) const PROBLEMS: &[Code] = &[
    Code::KafkaDown,
    Code::KafkaDenied,
    Code::GroupInUse,
    Code::TopicMissing,
    Code::NoOffsets,
    Code::CommitFailing,
];
/// Kafka expires offsets that are not committed again, by default after a week.
const RECOMMIT: Duration = Duration::from_secs(600);
/// Matching a pattern lists every topic of the cluster.
const PATTERN_REFRESH: Duration = Duration::from_secs(5);
/// How many partitions are named as having no offset.
const SHOWN: usize = 10;

pub(crate) struct Rounds<'a> {
    committer: &'a Committer,
    catalog: Option<(Catalog, Instant)>,
    starts: StartPolicy,
    ends: Ends,
    retired: Retired,
    /// The group is not known to be empty. Once it is, a commit that fails will tell.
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
    pub fn new(committer: &'a Committer) -> Self {
        Self {
            committer,
            catalog: None,
            starts: StartPolicy::new(committer.queue.start, &committer.queue.redrive_topic),
            ends: Ends::default(),
            retired: Retired::default(),
            expects_members: true,
            metadata_limit: METADATA_LIMIT,
            next_recommit: Instant::now(),
            problems: Vec::new(),
            traces: Traces::new(&committer.cx),
            agreed: false,
            compared: None,
        }
    }

    /// Whether the last round had nothing to do, and nothing to complain of.
    pub fn is_settled(&self) -> bool {
        self.agreed && self.problems.is_empty() && !self.retired.has_absent()
    }

    pub async fn run(&mut self) {
        let Committer { store, queue, presence, redis, kafka, metrics, .. } = self.committer;
        let (began, known) = (store.now(), std::mem::take(&mut self.problems));
        let result = self.round().await;
        metrics.round.observe(store.now().since(began));
        metrics.round_failures.inc_by(result.is_err().into());
        let is_sound = result.is_ok();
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
        // Someone else is handling these records.
        let must_halt = self.problems.iter().any(|problem| problem.code == Code::GroupInUse);
        let halt = (must_halt || (is_sound && presence.leads())).then_some(must_halt);
        self.expects_members = halt.unwrap_or(self.expects_members);
        redis.observe(store.mark_checked(began, halt, self.compared.as_ref()).await);
    }

    async fn round(&mut self) -> Result<(), RoundError> {
        let Committer { store, queue, cluster, kafka, presence, .. } = self.committer;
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
        // Until a partition is opened again, its old state is still there.
        let reopens =
            views.stored.keys().any(|of| matches!(steps.get(of), Some(CommitStep::Open(..))));
        self.compared = compared.clone().filter(|_| !reopens);
        confirmed::date_new_generations(queue, &mut steps, store.now());
        let recommit = began >= self.next_recommit;
        let rests = steps.values().all(|step| *step == CommitStep::Nothing);
        if self.act(steps, &views, &metadata_builder, recommit).await? {
            (self.agreed, self.compared) = (rests, compared);
            if recommit {
                self.next_recommit = began + RECOMMIT;
            }
        }
        retired::drop_uncommitted(self.committer, &catalog, &views).await?;
        self.retired.remove_deleted(self.committer, &mut self.ends).await
    }

    /// A step for each partition, unless the group is someone else's.
    async fn plan(&mut self, catalog: &Catalog, views: &OffsetViews) -> Result<Steps, RoundError> {
        let Committer { store, queue, cluster, .. } = self.committer;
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
            // Where the broker cannot say, the commit before opening finds any members too.
            let members = cluster.members(&queue.group).await.unwrap_or_default();
            if !members.is_empty() {
                return Err(notices::group_in_use(queue, &members, store.now()).into());
            }
        }
        if may_open {
            let list = Vec::from_iter(partitions.keys().cloned());
            let log_starts = cluster.offsets(&list, Bound::Start).await?;
            // A consumer that has only just left has committed since, and a committer that was
            // frozen may have been overtaken by another.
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
            self.problems.extend(refused.take(SHOWN).map(problem));
        }
        Ok(steps)
    }

    /// The partitions that are committed.
    fn partitions(&self, catalog: &Catalog) -> BTreeMap<Partition, TopicId> {
        self.retired.kept.clone().into_iter().chain(catalog.partitions.clone()).collect()
    }

    async fn views(&self, catalog: &Catalog) -> Result<OffsetViews, RoundError> {
        let partitions = Vec::from_iter(self.partitions(catalog).into_keys());
        OffsetViews::read(self.committer, &partitions, self.metadata_limit).await
    }

    async fn catalog(&mut self) -> Result<Catalog, RoundError> {
        let Committer { queue, cluster, .. } = self.committer;
        match &self.catalog {
            Some((catalog, read))
                if queue.topics.has_patterns() && read.elapsed() < PATTERN_REFRESH =>
            {
                Ok(catalog.clone())
            }
            _ => Ok(self.catalog.insert((cluster.sources(queue).await?, Instant::now())).0.clone()),
        }
    }

    /// Only opening needs to know where the logs start.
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
                // Another queue is welcome to a topic that this one no longer reads.
                CommitStep::Taken(_) if self.retired.kept.contains_key(partition) => None,
                step => Some((partition.clone(), step)),
            }
        };
        partitions.iter().filter_map(step).collect()
    }

    /// Says whether every step was carried out.
    async fn act(
        &mut self,
        steps: Steps,
        views: &OffsetViews,
        metadata_builder: &MetadataBuilder<'_>,
        recommit: bool,
    ) -> Result<bool, RoundError> {
        let Committer { store, queue, cluster, .. } = self.committer;
        let commit = |(partition, step): (&Partition, &CommitStep)| {
            let unfinished = match step {
                CommitStep::Commit(unfinished) | CommitStep::Open(unfinished, _) => unfinished,
                CommitStep::Nothing if recommit || metadata_builder.has_news(partition) => {
                    views.stored.get(partition)?
                }
                _ => return None,
            };
            let metadata =
                encode_metadata(&metadata_builder.of(partition, unfinished)).into_bytes();
            Some((partition.clone(), GroupOffset { offset: unfinished.commit(), metadata }))
        };
        let failed =
            cluster.commit(&queue.group, steps.iter().filter_map(commit).collect()).await?;

        // Before any opening: a worker must know where a generation began when it meets it.
        store.confirm(&confirmed::of(&steps, &views.stored, &failed)).await?;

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
