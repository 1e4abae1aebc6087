//! A model of a committer. It takes no lease, so every other one is a zombie to it.

use offramp_core::{
    Commit, Cursors, Found, Labelling, Log, Mark, Partition, Standing, Start, Step, Token, TopicId,
    reconcile,
};

use crate::settings;
use crate::world::{Env, Process};

const QUEUE: &str = "q";

pub struct Committer {
    labelling: Labelling,
    next: Option<(Partition, Phase)>,
}

enum Phase {
    Compare(Option<Commit>),
    /// With the opening to replace afterwards, if the partition is to be opened.
    Commit(Standing, Option<Replaces>),
    Open(Standing, Replaces),
}

/// The opening that was seen. If Redis has another by now, the opening is refused.
type Replaces = Option<Token>;

impl Committer {
    pub fn new(env: &Env) -> Self {
        Self { labelling: settings::labelling(&env.settings), next: None }
    }

    fn advance(&self, env: &mut Env, partition: &Partition, phase: Phase) -> Option<Phase> {
        let opened = env.redis.partitions.get(partition);
        let opening = opened.map(|opened| opened.cursors.opening);
        match phase {
            Phase::Compare(commit) => {
                let log = Log {
                    topic_id: TopicId([1; 16]),
                    start: 0,
                    end: Some(env.kafka[partition].end),
                };
                let stored = opened.map(|opened| &opened.progress.standing);
                match reconcile(
                    QUEUE,
                    Start::Earliest,
                    Found { stored, commit: commit.as_ref(), log },
                ) {
                    Step::Rest => None,
                    Step::Commit(standing) => Some(Phase::Commit(standing, None)),
                    Step::Open(standing, _) => Some(Phase::Commit(standing, Some(opening))),
                    step => panic!("{step:?} in a group of our own"),
                }
            }
            Phase::Commit(standing, opens) => {
                // The metadata has room for only so many ranges.
                let mut mark = Mark::new(QUEUE, standing.clone());
                let room = env.rng.usize(1..8);
                mark.standing.left.iter_mut().for_each(|left| left.join_highest(room));
                env.promises.covers(&mark.standing, partition, &env.kafka);
                env.promises.repeats_keys_whole(&mark.standing, partition, &env.kafka);
                env.kafka.get_mut(partition)?.commit =
                    Some(Commit { offset: standing.position(), mark: Some(mark) });
                Some(Phase::Open(standing, opens?))
            }
            Phase::Open(standing, replaces) if replaces == opening => {
                env.promises.opened(replaces.is_some());
                let cursors = Cursors::open(&standing, &self.labelling, Token(env.rng.u64(1..)));
                env.redis.open(partition, standing, cursors);
                None
            }
            Phase::Open(..) => None,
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
