//! A model of a committer. One that is frozen in the middle of a round goes on with it when it
//! wakes, although its successor has the lease by then.

use std::collections::BTreeMap;
use std::sync::Arc;

use offramp_core::{
    Checkpoint, Commit, CommitMetadata, CommitStep, Delivery, Event, JournalFollower, OpenCause,
    Order, Partition, PartitionFacts, PartitionLog, PauseHistory, PriorityRules, Progress, Release,
    Start, Token, TopicId, UnsettledCall, reconcile,
};

use crate::kafka::Log;
use crate::state_topic::Term;
use crate::world::{Env, LEASE_STEPS, Process};

const QUEUE: &str = "q";

pub struct Committer {
    name: u64,
    rules: PriorityRules,
    waits_after_loss: bool,
    topic: Topic,
    follower: JournalFollower,
    phase: Phase,
    round: Round,
}

/// What the committer knows of the state topic.
enum Topic {
    Unknown,
    /// It does not exist, or may not be used.
    Missing,
    Open(Term),
}

#[derive(Default)]
struct Round {
    token: Token,
    server: u32,
    commits: BTreeMap<Partition, Commit>,
    progress: BTreeMap<Partition, Progress>,
    steps: BTreeMap<Partition, CommitStep>,
    pauses: PauseHistory,
    metadata: BTreeMap<Partition, CommitMetadata>,
    next: Checkpoint,
}

/// The next call to a server. It returns the call after it, or `None` to end the round.
#[derive(Clone, Copy)]
struct Phase(fn(&mut Committer, &mut Env) -> Option<Phase>);

impl Committer {
    pub fn new(env: &mut Env) -> Self {
        Self {
            name: env.rng.u64(1..),
            rules: env.settings.rules.clone(),
            waits_after_loss: env.settings.order != Order::None || env.settings.tenants.is_some(),
            topic: Topic::Unknown,
            follower: JournalFollower::default(),
            phase: Phase(Self::begin),
            round: Round::default(),
        }
    }

    fn begin(&mut self, env: &mut Env) -> Option<Phase> {
        let (holder, renewed) = env.committer_lease;
        if ![0, self.name].contains(&holder) && env.step <= renewed + LEASE_STEPS {
            return None;
        }
        env.committer_lease = (self.name, env.step);
        if (env.redis.round, env.redis.server) != (self.round.token, self.round.server) {
            (self.topic, self.follower) = (Topic::Unknown, JournalFollower::default());
        }
        env.redis.round = Token(env.rng.u64(1..));
        self.round = Round { token: env.redis.round, server: env.redis.server, ..Round::default() };
        Some(Phase(Self::read_commits))
    }

    fn read_commits(&mut self, env: &mut Env) -> Option<Phase> {
        let commit = |(name, log): (&Partition, &Log)| Some((name.clone(), log.commit.clone()?));
        self.round.commits = env.kafka.iter().filter_map(commit).collect();
        Some(Phase(Self::read_progress))
    }

    fn read_progress(&mut self, env: &mut Env) -> Option<Phase> {
        let opened = env.redis.partitions.iter();
        self.round.progress =
            opened.map(|(name, of)| (name.clone(), of.progress.clone())).collect();
        let must_load = match &self.topic {
            Topic::Unknown => true,
            Topic::Missing => self.committed().any(|metadata| metadata.checkpoint.is_some()),
            Topic::Open(term) => term.topic_id != env.state_topic.id && env.rng.bool(),
        };
        if must_load { Some(Phase(Self::load)) } else { self.plan(env) }
    }

    fn load(&mut self, env: &mut Env) -> Option<Phase> {
        self.topic = match Term::load(&env.state_topic) {
            Some(_) if env.state_topic.is_unreachable => Topic::Unknown,
            Some(term) => Topic::Open(term),
            None => Topic::Missing,
        };
        Some(Phase(Self::plan))
    }

    /// Picks each partition's step, and restores the pauses.
    fn plan(&mut self, env: &mut Env) -> Option<Phase> {
        if self.term().is_some_and(|term| !term.has_begun()) {
            self.begin_term(env);
            return Some(Phase(Self::plan));
        }
        let saved = self.saved().cloned().unwrap_or_default();
        let mut pauses = saved.pauses.clone();
        self.committed().for_each(|metadata| pauses.merge(&metadata.pauses));
        env.redis.merge_pauses(&pauses, Token(env.rng.u64(1..)));
        let round = &mut self.round;
        round.pauses = env.redis.pause_history.clone();

        for (partition, log) in &env.kafka {
            let (commit, checkpoint) = (round.commits.get(partition), saved.partition(partition));
            let mut stored = round.progress.get_mut(partition).map(|of| &mut of.unfinished);
            let committed = commit.and_then(|of| of.metadata.as_ref()).map(|of| &of.unfinished);
            for other in committed.into_iter().chain(checkpoint.map(|of| &of.unfinished)) {
                stored.iter_mut().for_each(|stored| stored.keep_ahead_of(other));
            }
            let facts = PartitionFacts {
                stored: stored.as_deref(),
                commit,
                checkpoint,
                log: PartitionLog { topic_id: TopicId([1; 16]), start: 0, end: Some(log.end) },
                epoch_ends: None,
            };
            let step = match reconcile(QUEUE, Start::Earliest, facts, env.now) {
                CommitStep::Open(..) if log.commit.as_ref() != commit => CommitStep::Wait,
                step @ (CommitStep::Commit | CommitStep::Open(..)) => step,
                step => panic!("{step:?} in a group of our own"),
            };
            round.steps.insert(partition.clone(), step);
        }
        let needs_topic = self.make_metadata(env) && env.state_topic.is_allowed;
        let creates = needs_topic && matches!(self.topic, Topic::Missing);
        Some(Phase(if creates { Self::create_topic } else { Self::take_journal }))
    }

    /// Returns whether the queue needs more than this metadata.
    fn make_metadata(&mut self, env: &mut Env) -> bool {
        let round = &mut self.round;
        let mut needs_more = !round.pauses.changes.is_empty() || env.promises.at_most_once;
        for (partition, step) in &round.steps {
            let progress = match step {
                CommitStep::Open(state, _) => &Progress::opened(partition.clone(), state),
                CommitStep::Commit => &round.progress[partition],
                _ => continue,
            };
            let mut metadata = CommitMetadata::new(QUEUE, progress.unfinished.clone());
            metadata.pauses = round.pauses.of_partition(partition);
            // The metadata has room for only so many ranges.
            let room = env.rng.usize(1..8);
            metadata.unfinished.offsets.join_highest(room);
            needs_more |= progress.needs_checkpoint
                || metadata.unfinished != progress.unfinished
                || metadata.unfinished.has_restarted();
            round.metadata.insert(partition.clone(), metadata);
        }
        needs_more
    }

    fn create_topic(&mut self, env: &mut Env) -> Option<Phase> {
        env.state_topic.records.get_or_insert_default();
        self.load(env);
        self.begin_term(env);
        // Another committer has been quicker, and this round has not seen its checkpoint.
        self.saved().is_none().then_some(Phase(Self::take_journal))
    }

    fn take_journal(&mut self, env: &mut Env) -> Option<Phase> {
        if env.redis.round != self.round.token {
            return None;
        }
        let entries = std::mem::take(&mut env.redis.journal);
        if env.loses_reply() {
            return None;
        }
        entries.into_iter().for_each(|entry| self.follower.apply(entry));
        let mut next = self.saved().cloned().unwrap_or_default();
        let (round, mut has_missed) = (&mut self.round, false);
        self.follower.retain(|of| !matches!(round.steps[of], CommitStep::Open(..)));
        for (partition, step) in &round.steps {
            let state = match step {
                CommitStep::Open(state, _) => Some(Arc::new((**state).clone())),
                CommitStep::Commit => {
                    let stored = &round.progress[partition].unfinished;
                    let state = self.follower.state(partition, stored);
                    let saved = next.partition(partition).map(|of| of.unfinished.recency());
                    has_missed |= state.is_none() && saved < Some(stored.recency());
                    state
                }
                _ => None,
            };
            next.partitions.extend(state.map(|state| (partition.clone(), state)));
        }
        round.next = Checkpoint { pauses: round.pauses.clone(), ..next };
        if has_missed {
            env.promises.seen.insert("the committer missed entries of the journal");
            env.redis.post(Event::JournalMissed);
        }
        Some(Phase(if env.rng.u8(..8) == 0 { Self::renew_term } else { Self::write_checkpoint }))
    }

    fn renew_term(&mut self, env: &mut Env) -> Option<Phase> {
        self.begin_term(env);
        Some(Phase(Self::write_checkpoint))
    }

    fn write_checkpoint(&mut self, env: &mut Env) -> Option<Phase> {
        let next = std::mem::take(&mut self.round.next);
        if self.term().is_some_and(|term| !term.write(&mut env.state_topic, next)) {
            self.topic = Topic::Unknown;
            let is_overtaken = env.redis.round != self.round.token;
            env.promises.seen.extend(is_overtaken.then_some("a replaced committer has written"));
        }
        for (partition, step) in &mut self.round.steps {
            if let (Topic::Unknown, CommitStep::Open(_, OpenCause::StateLost | OpenCause::Seek)) =
                (&self.topic, &step)
            {
                env.promises.seen.insert("a recovery waited for the state topic");
                *step = CommitStep::Wait;
                self.round.metadata.remove(partition);
            }
        }
        Some(Phase(Self::commit))
    }

    fn commit(&mut self, env: &mut Env) -> Option<Phase> {
        let checkpoint = match self.topic {
            Topic::Unknown => self.committed().find_map(|metadata| metadata.checkpoint),
            Topic::Missing => None,
            Topic::Open(_) => Some(0),
        };
        for (partition, metadata) in &self.round.metadata {
            env.promises.committed(&metadata.unfinished, partition, &env.kafka);
            if matches!(self.topic, Topic::Unknown) {
                let saved = Term::load(&env.state_topic).and_then(|term| term.saved);
                let saved = saved.as_ref().and_then(|all| all.partition(partition));
                env.promises.decided.committed_alone(partition, &metadata.unfinished, saved);
            }
            let metadata = CommitMetadata { checkpoint, ..metadata.clone() };
            let commit = Commit { offset: metadata.unfinished.commit(), metadata: Some(metadata) };
            env.kafka.get_mut(partition)?.commit = Some(commit);
        }
        Some(Phase(Self::open))
    }

    fn open(&mut self, env: &mut Env) -> Option<Phase> {
        let mut is_compared = !matches!(self.topic, Topic::Unknown);
        for (partition, step) in &self.round.steps {
            let stored = self.round.progress.get(partition).map(|of| of.unfinished.generation);
            let found = env.redis.partitions.get(partition).map(|of| of.cursor.generation);
            match step {
                CommitStep::Open(state, cause)
                    if env.redis.round == self.round.token && found == stored =>
                {
                    env.promises.opened(found.is_some());
                    env.promises.covers(&state.unfinished, partition);
                    if let Some(loss) = self.loss(env).filter(|_| *cause == OpenCause::StateLost) {
                        env.redis.post(Event::Unsettled(loss));
                    }
                    env.redis.open(partition, state, (&self.rules, Token(env.rng.u64(1..))));
                }
                CommitStep::Commit => {}
                _ => is_compared = false,
            }
        }
        if is_compared {
            let loss = self.loss(env);
            env.redis.record_check(self.round.server, loss);
        }
        (env.settings.delivery == Delivery::AtMostOnce).then_some(Phase(Self::confirm_releases))
    }

    fn confirm_releases(&mut self, env: &mut Env) -> Option<Phase> {
        for (partition, progress) in &self.round.progress {
            let recency = Some(progress.unfinished.recency());
            let saved = self.saved().and_then(|all| all.partition(partition));
            if let Some(request) = progress.release_request
                && self.round.metadata.get(partition).map(|of| of.unfinished.recency()) == recency
                && (saved.map(|of| of.unfinished.recency()) >= recency
                    || !env.state_topic.is_allowed)
            {
                env.redis.post(Event::Released(Release { partition: partition.clone(), request }));
            }
        }
        None
    }

    fn begin_term(&mut self, env: &mut Env) {
        let id = Token(env.rng.u64(1..));
        if self.term().is_some_and(|term| !term.begin(&mut env.state_topic, id)) {
            self.topic = Topic::Unknown;
        }
    }

    fn term(&mut self) -> Option<&mut Term> {
        if let Topic::Open(term) = &mut self.topic { Some(term) } else { None }
    }

    fn saved(&self) -> Option<&Checkpoint> {
        if let Topic::Open(term) = &self.topic { term.saved.as_ref() } else { None }
    }

    fn committed(&self) -> impl Iterator<Item = &CommitMetadata> {
        self.round.commits.values().filter_map(|commit| commit.metadata.as_ref())
    }

    /// Tells the prioritizer that calls may be running which Redis no longer knows of.
    fn loss(&self, env: &mut Env) -> Option<UnsettledCall> {
        self.waits_after_loss.then(|| UnsettledCall {
            id: Token(env.rng.u64(1..)),
            since: env.now,
            of: None,
        })
    }
}

impl Process for Committer {
    fn step(&mut self, env: &mut Env) {
        if env.committer_lease.0 == self.name {
            env.committer_lease.1 = env.step;
        }
        self.phase = (self.phase.0)(self, env).unwrap_or(Phase(Self::begin));
    }
}
