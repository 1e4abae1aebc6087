//! A model of a committer. It takes no lease, so several of them act at once, as a frozen one and
//! its successor would.

use offramp_core::{
    Commit, CommitMetadata, CommitStep, CommittedOffset, CursorRules, Cursors, Delivery, Event,
    Partition, PartitionFacts, PartitionLog, Start, Token, TopicId, UnfinishedOffsets, reconcile,
};

use crate::settings;
use crate::world::{Env, Process};

const QUEUE: &str = "q";

pub struct Committer {
    cursor_rules: CursorRules,
    next: Option<(Partition, Phase)>,
}

enum Phase {
    Compare(Option<Commit>),
    /// With the epoch to replace afterwards, if the partition is to be opened.
    Commit(UnfinishedOffsets, Option<Replaces>),
    Open(UnfinishedOffsets, Replaces),
    /// Under at-most-once, tells the prioritizer that Kafka has this commit.
    Confirm(UnfinishedOffsets),
}

/// The epoch that was seen. If Redis has another by now, the partition is not opened.
type Replaces = Option<Token>;

impl Committer {
    pub fn new(env: &Env) -> Self {
        Self { cursor_rules: settings::cursor_rules(&env.settings), next: None }
    }

    fn advance(&self, env: &mut Env, partition: &Partition, phase: Phase) -> Option<Phase> {
        let opened = env.redis.partitions.get(partition);
        let epoch = opened.map(|opened| opened.cursors.epoch);
        let at_most_once = env.settings.delivery == Delivery::AtMostOnce;
        match phase {
            Phase::Compare(commit) => {
                let end = Some(env.kafka[partition].end);
                let log = PartitionLog { topic_id: TopicId([1; 16]), start: 0, end };
                let mut progress = opened.map(|opened| opened.progress.clone());
                if let Some(progress) = progress.as_mut().filter(|_| at_most_once) {
                    progress.keep_ahead_of(commit.as_ref());
                }
                let stored = progress.as_ref().map(|progress| &progress.unfinished);
                match reconcile(
                    QUEUE,
                    Start::Earliest,
                    PartitionFacts { stored, commit: commit.as_ref(), log },
                ) {
                    CommitStep::Nothing => stored.cloned().map(Phase::Confirm),
                    CommitStep::Commit(unfinished) => Some(Phase::Commit(unfinished, None)),
                    CommitStep::Open(unfinished, _) => Some(Phase::Commit(unfinished, Some(epoch))),
                    step => panic!("{step:?} in a group of our own"),
                }
            }
            Phase::Commit(unfinished, opens) => {
                // The metadata has room for only so many ranges.
                let mut metadata = CommitMetadata::new(QUEUE, unfinished.clone());
                let room = env.rng.usize(1..8);
                metadata
                    .unfinished
                    .by_cursor
                    .iter_mut()
                    .for_each(|offsets| offsets.join_highest(room));
                env.promises.covers(&metadata.unfinished, partition, &env.kafka);
                env.promises.repeats_keys_whole(&metadata.unfinished, partition, &env.kafka);
                let commit = Commit { offset: unfinished.commit(), metadata: Some(metadata) };
                env.kafka.get_mut(partition)?.commit = Some(commit);
                Some(match opens {
                    Some(replaces) => Phase::Open(unfinished, replaces),
                    None => Phase::Confirm(unfinished),
                })
            }
            Phase::Open(unfinished, replaces) if replaces == epoch => {
                env.promises.opened(replaces.is_some());
                let cursors =
                    Cursors::open(&unfinished, &self.cursor_rules, Token(env.rng.u64(1..)));
                env.redis.open(partition, cursors);
                None
            }
            Phase::Confirm(unfinished)
                if at_most_once && unfinished.commit() > opened?.progress.confirmed_commit =>
            {
                let (generation, offset) = (unfinished.generation, unfinished.commit());
                env.redis.post(Event::Committed(CommittedOffset {
                    partition: partition.clone(),
                    generation,
                    offset,
                }));
                None
            }
            Phase::Open(..) | Phase::Confirm(_) => None,
        }
    }
}

impl Process for Committer {
    fn step(&mut self, env: &mut Env) {
        self.next = match self.next.take() {
            Some((partition, phase)) => {
                self.advance(env, &partition, phase).map(|phase| (partition, phase))
            }
            None => {
                let partition = env.any_partition();
                let commit = env.kafka[&partition].commit.clone();
                Some((partition, Phase::Compare(commit)))
            }
        };
    }
}
