//! One round: compare Kafka with Redis, commit, and open what needs opening.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use offramp_core::{Cause, Cursors, Found, Log, Offset, Partition, Start, Step, reconcile};
use offramp_kafka::{Bound, Catalog, GroupOffset};
use offramp_protocol::{Code, MARK_LIMIT, Problem, encode_mark};
use offramp_store::{Opening, new_token};
use tokio::time::Instant;
use tracing::warn;

use crate::sides::Sides;
use crate::traces::Traces;
use crate::{Committer, confirmed, notices};

/// The kinds of problem that a round finds.
pub(crate) const PROBLEMS: &[Code] = &[
    Code::KafkaDown,
    Code::KafkaDenied,
    Code::GroupInUse,
    Code::TopicMissing,
    Code::NoOffsets,
    Code::OtherOrigin,
    Code::CommitFailing,
];
/// Kafka expires offsets that are not committed again, by default after a week.
const RECOMMIT: Duration = Duration::from_secs(600);
/// Matching a pattern lists every topic of the cluster.
const PATTERN_REFRESH: Duration = Duration::from_secs(5);

pub(crate) struct Rounds<'a> {
    committer: &'a Committer,
    catalog: Option<(Catalog, Instant)>,
    /// Where each partition starts if it has no offsets, as decided when it was first seen.
    starts: Option<HashMap<Partition, Start>>,
    /// The group is not known to be empty. Once it is, a commit that fails will tell.
    expects_members: bool,
    /// Topics that were there from the start, but could not be looked at.
    hidden: BTreeSet<String>,
    mark_limit: usize,
    next_recommit: Instant,
    problems: Vec<Problem>,
    traces: Traces,
    /// The last round found Kafka and Redis to agree on every partition.
    agreed: bool,
}

/// Why a round was cut short.
pub(crate) enum Halt {
    Kafka(offramp_kafka::Error),
    Redis(offramp_store::Error),
    Problem(Box<Problem>),
}

impl From<offramp_kafka::Error> for Halt {
    fn from(error: offramp_kafka::Error) -> Self {
        Self::Kafka(error)
    }
}

impl From<offramp_store::Error> for Halt {
    fn from(error: offramp_store::Error) -> Self {
        Self::Redis(error)
    }
}

impl From<Problem> for Halt {
    fn from(problem: Problem) -> Self {
        Self::Problem(Box::new(problem))
    }
}

impl<'a> Rounds<'a> {
    pub fn new(committer: &'a Committer) -> Self {
        Self {
            committer,
            catalog: None,
            starts: None,
            expects_members: true,
            hidden: BTreeSet::new(),
            mark_limit: MARK_LIMIT,
            next_recommit: Instant::now(),
            problems: Vec::new(),
            traces: Traces::new(&committer.cx),
            agreed: false,
        }
    }

    /// Whether the last round had nothing to do, and nothing to complain of.
    pub fn is_settled(&self) -> bool {
        self.agreed && self.problems.is_empty()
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
            Err(Halt::Redis(error)) => return redis.failed(&error),
            Err(Halt::Problem(problem)) => self.problems.push(*problem),
            Err(Halt::Kafka(error)) => {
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
        // Someone else is handling these records, or the offsets are not this state's.
        let must_halt = self
            .problems
            .iter()
            .any(|problem| matches!(problem.code, Code::GroupInUse | Code::OtherOrigin));
        let halt = (must_halt || (is_sound && presence.leads())).then_some(must_halt);
        self.expects_members = halt.unwrap_or(self.expects_members);
        redis.observe(store.mark_checked(began, halt).await);
    }

    async fn round(&mut self) -> Result<(), Halt> {
        let Committer { store, queue, cluster, kafka, .. } = self.committer;
        let began = Instant::now();
        self.agreed = false;
        let catalog = self.catalog().await?;
        let partitions = catalog.list();
        self.problems.extend(offramp_admin::missing_topics(queue, &catalog, store.now()));
        let sides = Sides::read(self.committer, &partitions, self.mark_limit).await?;
        let ends = cluster.offsets(&partitions, Bound::End).await?;
        kafka.ok();
        let origin = format!("group {} of cluster {}", queue.group, cluster.id().await?);
        if let Some(recorded) = store.other_origin(&origin, sides.stored.is_empty()).await? {
            return Err(notices::other_origin(queue, &recorded, &origin, store.now()).into());
        }
        self.choose_starts(&catalog, &sides);
        self.drop_strays(&catalog, &sides).await?;

        let mut steps = self.steps(&catalog, &sides, &ends, None);
        if let Some(Step::Taken(other)) = steps.values().find(|step| matches!(step, Step::Taken(_)))
        {
            return Err(notices::group_taken(queue, other, store.now()).into());
        }
        let opens = steps.values().any(|step| matches!(step, Step::Open(..)));
        if opens || self.expects_members {
            // Where the broker cannot say, the commit before opening finds any members too.
            let members = cluster.members(&queue.group).await.unwrap_or_default();
            if !members.is_empty() {
                return Err(notices::group_in_use(queue, &members, store.now()).into());
            }
        }
        if opens {
            let starts = cluster.offsets(&partitions, Bound::Start).await?;
            // A consumer that has only just left has committed since, and a committer that was
            // frozen may have been overtaken by another.
            let again = Sides::read(self.committer, &partitions, self.mark_limit).await?;
            steps = self.steps(&catalog, &sides, &ends, Some(&starts));
            steps.retain(|partition, _| {
                again.commits.get(partition) == sides.commits.get(partition)
            });
        }
        if steps.values().any(|step| *step == Step::NoOffsets) {
            self.problems.push(notices::no_offsets(queue, store.now()));
        }
        if !self.committer.presence.leads() {
            return Ok(());
        }
        confirmed::date_new_generations(queue, &mut steps, store.now());
        let recommit = began >= self.next_recommit;
        let rests = steps.values().filter(|step| **step == Step::Rest).count();
        self.act(steps, &sides, recommit).await?;
        self.agreed = rests == partitions.len();
        if recommit {
            self.next_recommit = began + RECOMMIT;
        }
        Ok(())
    }

    async fn catalog(&mut self) -> Result<Catalog, Halt> {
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

    /// `start` is for the partitions that a new group finds. What appears later is read whole.
    fn choose_starts(&mut self, catalog: &Catalog, sides: &Sides) {
        let configured = self.committer.queue.start;
        let has_run =
            !sides.stored.is_empty() || sides.commits.values().any(|commit| commit.mark.is_some());
        let refuses = configured == Start::Committed && sides.commits.is_empty() && !has_run;
        let start = if refuses || (self.starts.is_none() && !has_run) {
            configured
        } else {
            Start::Earliest
        };
        if self.starts.is_none() && !has_run {
            self.hidden = catalog.hidden().map(str::to_owned).collect();
        }
        let starts = self.starts.get_or_insert_default();
        starts.retain(|_, start| *start != Start::Committed);
        for partition in catalog.partitions.keys() {
            let was_hidden = self.hidden.contains(&*partition.topic) && configured == Start::Latest;
            let start = if was_hidden { configured } else { start };
            let is_redrive = *partition.topic == self.committer.queue.redrive_topic;
            let start = if is_redrive && !refuses { Start::Earliest } else { start };
            starts.entry(partition.clone()).or_insert(start);
        }
    }

    /// Under at-most-once, drops what is staged of partitions that the queue no longer reads. No
    /// commit would ever release it, and the group's offset still lies before it.
    async fn drop_strays(&self, catalog: &Catalog, sides: &Sides) -> Result<(), Halt> {
        let Committer { store, queue, presence, .. } = self.committer;
        let is_stray = |partition: &&Partition| {
            !catalog.partitions.contains_key(partition)
                && catalog.hidden().all(|topic| topic != &*partition.topic)
        };
        for partition in sides.withholding.iter().filter(is_stray).filter(|_| presence.leads()) {
            let standing = &sides.stored[partition];
            let cursors = Cursors::open(standing, &queue.labelling(), new_token());
            store
                .open(&[Opening {
                    partition: partition.clone(),
                    replaces: Some(standing.generation),
                    cursors,
                }])
                .await?;
            warn!(
                "{partition} is no longer one of the queue's, so what was staged of it will not run"
            );
        }
        Ok(())
    }

    /// Only opening needs to know where the logs start.
    fn steps(
        &self,
        catalog: &Catalog,
        sides: &Sides,
        ends: &BTreeMap<Partition, Offset>,
        log_starts: Option<&BTreeMap<Partition, Offset>>,
    ) -> BTreeMap<Partition, Step> {
        let step = |(partition, &topic_id): (&Partition, _)| {
            let start = log_starts.map_or(Some(&0), |starts| starts.get(partition))?;
            let log = Log { topic_id, start: *start, end: *ends.get(partition)? };
            let found = Found {
                stored: sides.stored.get(partition),
                commit: sides.commits.get(partition),
                log,
            };
            let start = *self.starts.as_ref()?.get(partition)?;
            Some((partition.clone(), reconcile(&self.committer.queue.name, start, found)))
        };
        catalog.partitions.iter().filter_map(step).collect()
    }

    async fn act(
        &mut self,
        steps: BTreeMap<Partition, Step>,
        sides: &Sides,
        recommit: bool,
    ) -> Result<(), Halt> {
        let Committer { store, queue, cluster, .. } = self.committer;
        let commit = |(partition, step): (&Partition, &Step)| {
            let standing = match step {
                Step::Commit(standing) | Step::Open(standing, _) => standing,
                Step::Rest if recommit => sides.stored.get(partition)?,
                _ => return None,
            };
            let metadata = encode_mark(&queue.name, standing).into_bytes();
            Some((partition.clone(), GroupOffset { offset: standing.commit(), metadata }))
        };
        let failed =
            cluster.commit(&queue.group, steps.iter().filter_map(commit).collect()).await?;

        // Before any opening: a worker must know where a generation began when it meets it.
        store.confirm(&confirmed::of(&steps, &sides.stored, &failed)).await?;

        let (mut openings, mut causes, mut positions) =
            (Vec::new(), Vec::<(_, Cause, _)>::new(), BTreeMap::new());
        for (partition, step) in
            steps.into_iter().filter(|(partition, _)| !failed.contains_key(partition))
        {
            let stored = sides.stored.get(&partition);
            if let Step::Open(standing, cause) = step {
                let cursors = Cursors::open(&standing, &queue.labelling(), new_token());
                causes.push((partition.clone(), cause, standing));
                openings.push(Opening {
                    partition,
                    replaces: stored.map(|stored| stored.generation),
                    cursors,
                });
            } else if let Some(stored) = stored {
                positions.insert(partition, stored.position());
            }
        }
        if !openings.is_empty() && store.open(&openings).await? > 0 {
            for notice in notices::opened(queue, &causes, store.now()) {
                store.notify(&notice).await?;
            }
        }
        store.release(&sides.releases(positions.keys())).await?;
        self.traces.commit(store, &queue.group, &positions).await?;
        match failed.into_values().next() {
            Some(offramp_kafka::Error::MetadataTooLarge) if self.mark_limit > 64 => {
                self.mark_limit /= 2
            }
            Some(error) => return Err(error.into()),
            None => {}
        }
        Ok(())
    }
}
