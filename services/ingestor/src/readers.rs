//! The Kafka consumers: one for each priority that has had to read by itself.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use offramp_config::Kafka;
use offramp_core::{Offset, Partition, Priority};
use offramp_kafka::{Error, Reader};
use offramp_runtime::Context;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A reader that is at most this many offsets short of its cursor reads on rather than seeks.
const NEAR: Offset = 50_000;

/// The reader of one account.
pub(crate) struct Head {
    pub reader: Reader,
    /// For each partition that it reads, the next offset.
    pub positions: HashMap<Partition, Offset>,
    /// Since when its next record has been of a partition that has no room.
    pub stalled: Option<Instant>,
    /// Partitions that it has stopped reading for lack of room.
    pub resting: HashSet<Partition>,
}

pub(crate) struct Readers {
    kafka: Kafka,
    group: String,
    queues: usize,
    pub arrived: Arc<Notify>,
    pub heads: [Option<Head>; Priority::LIMIT],
}

/// Where each account's reader should be in a partition, and whether it may start there now.
pub(crate) type Plan = [Option<(Offset, bool)>; Priority::LIMIT];

impl Readers {
    pub fn new(cx: &Context, group: &str) -> Self {
        Self {
            kafka: cx.config.kafka.clone(),
            queues: cx.queue_count,
            group: group.to_owned(),
            arrived: Arc::default(),
            heads: Default::default(),
        }
    }

    /// Moves the readers to where the plans want them, and gives the partitions that wait for room.
    pub fn follow(&mut self, plans: &[(Partition, Plan)]) -> Result<HashSet<Partition>, Error> {
        let mut waiting = HashSet::default();
        for (account, head) in self.heads.iter_mut().enumerate() {
            let (mut stop, mut start) = (Vec::new(), Vec::new());
            for (partition, plan) in plans {
                let position = head.as_ref().and_then(|head| head.positions.get(partition));
                match (position, plan[account]) {
                    (Some(position), Some((wanted, _)))
                        if (0..=NEAR).contains(&(wanted - position)) =>
                    {
                        continue;
                    }
                    (Some(_), _) => stop.push(partition.clone()),
                    (None, _) => {}
                }
                match plan[account] {
                    Some((wanted, true)) => start.push((partition.clone(), wanted)),
                    Some((_, false)) => drop(waiting.insert(partition.clone())),
                    None => {}
                }
            }
            if head.is_none() && !start.is_empty() {
                let reader =
                    Reader::new(&self.kafka, &self.group, self.queues, self.arrived.clone())?;
                *head = Some(Head {
                    reader,
                    positions: HashMap::default(),
                    stalled: None,
                    resting: HashSet::default(),
                });
            }
            if let Some(head) = head {
                head.stop(&stop)?;
                head.reader.start(&start)?;
                for (partition, offset) in start {
                    head.resting.remove(&partition);
                    head.positions.insert(partition, offset);
                }
            }
        }
        Ok(waiting)
    }

    /// Stops every reader of these partitions.
    pub fn stop(&mut self, partitions: &[Partition]) -> Result<(), Error> {
        let plans: Vec<_> =
            partitions.iter().map(|partition| (partition.clone(), Plan::default())).collect();
        self.follow(&plans).map(drop)
    }

    pub fn is_resting(&self, partition: &Partition, account: Priority) -> bool {
        self.heads[account.index()].as_ref().is_some_and(|head| head.resting.contains(partition))
    }

    /// When the longest stall began.
    pub fn stalled(&self) -> Option<Instant> {
        self.heads.iter().flatten().filter_map(|head| head.stalled).min()
    }

    /// The furthest end of the log that any reader has been told of.
    pub fn known_end(&self, partition: &Partition) -> Option<Offset> {
        self.heads.iter().flatten().filter_map(|head| head.reader.known_end(partition)).max()
    }

    /// Closing a consumer blocks, and nothing depends on it.
    pub fn close(self) {
        tokio::task::spawn_blocking(|| drop(self));
    }
}

impl Head {
    pub fn stop(&mut self, partitions: &[Partition]) -> Result<(), Error> {
        for partition in partitions {
            self.positions.remove(partition);
        }
        self.reader.stop(partitions)
    }
}
