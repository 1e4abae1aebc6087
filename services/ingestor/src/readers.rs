//! The ingestor's Kafka consumers. Priorities whose cursors (their next offsets to stage) are at
//! the same offset share one, and a priority gets its own when it has to read from elsewhere. The
//! room in Redis is counted by priority too, in what the code calls accounts.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use offramp_config::Kafka;
use offramp_core::{Offset, Partition, Priority};
use offramp_kafka::{Error, Reader};
use offramp_runtime::Context;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A reader that is at most this many offsets short of its cursor reads on instead of seeking.
const MAX_READ_ON_OFFSETS: Offset = 50_000;

/// The Kafka consumer of one priority, and the state of its partitions.
pub(crate) struct PriorityReader {
    pub reader: Reader,
    pub positions: HashMap<Partition, ReaderPosition>,
    /// Since when the reader's next record has belonged to a partition that has no room.
    pub stalled: Option<Instant>,
    /// Partitions that it has stopped reading for lack of room.
    pub suspended: HashSet<Partition>,
}

/// Where a reader has started in a partition, and the next offset that it reads there.
pub(crate) struct ReaderPosition {
    pub start: Offset,
    pub next: Offset,
}

pub(crate) struct Readers {
    kafka: Kafka,
    group: String,
    queues: usize,
    pub arrived: Arc<Notify>,
    pub by_priority: [Option<PriorityReader>; Priority::LIMIT],
}

/// For one partition, the offset at which each priority's reader should be, and whether it has room
/// to start there now.
pub(crate) type ReaderPlan = [Option<(Offset, bool)>; Priority::LIMIT];

impl Readers {
    pub fn new(cx: &Context, group: &str) -> Self {
        Self {
            kafka: cx.config.kafka.clone(),
            queues: cx.queue_count,
            group: group.to_owned(),
            arrived: Arc::default(),
            by_priority: Default::default(),
        }
    }

    /// Moves the readers to where the plans want them, and returns the partitions that wait for
    /// room.
    pub fn apply_plans(
        &mut self,
        plans: &[(Partition, ReaderPlan)],
    ) -> Result<HashSet<Partition>, Error> {
        let mut waiting = HashSet::default();
        for (account, consumer) in self.by_priority.iter_mut().enumerate() {
            let (mut stop, mut start) = (Vec::new(), Vec::new());
            for (partition, plan) in plans {
                let position =
                    consumer.as_ref().and_then(|consumer| consumer.positions.get(partition));
                match (position, plan[account]) {
                    (Some(position), Some((wanted, _)))
                        if (0..=MAX_READ_ON_OFFSETS).contains(&(wanted - position.next)) =>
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
            if consumer.is_none() && !start.is_empty() {
                let reader =
                    Reader::new(&self.kafka, &self.group, self.queues, self.arrived.clone())?;
                *consumer = Some(PriorityReader {
                    reader,
                    positions: HashMap::default(),
                    stalled: None,
                    suspended: HashSet::default(),
                });
            }
            if let Some(consumer) = consumer {
                consumer.stop(&stop)?;
                consumer.reader.start(&start)?;
                for (partition, offset) in start {
                    consumer.suspended.remove(&partition);
                    consumer
                        .positions
                        .insert(partition, ReaderPosition { start: offset, next: offset });
                }
            }
        }
        Ok(waiting)
    }

    /// Stops every reader of these partitions.
    pub fn stop(&mut self, partitions: &[Partition]) -> Result<(), Error> {
        let plans: Vec<_> =
            partitions.iter().map(|partition| (partition.clone(), ReaderPlan::default())).collect();
        self.apply_plans(&plans).map(drop)
    }

    pub fn is_suspended(&self, partition: &Partition, account: Priority) -> bool {
        self.by_priority[account.index()]
            .as_ref()
            .is_some_and(|consumer| consumer.suspended.contains(partition))
    }

    /// When the longest stall began.
    pub fn stalled(&self) -> Option<Instant> {
        self.by_priority.iter().flatten().filter_map(|consumer| consumer.stalled).min()
    }

    /// The furthest end of the log that any reader has been told of.
    pub fn known_end(&self, partition: &Partition) -> Option<Offset> {
        self.by_priority
            .iter()
            .flatten()
            .filter_map(|consumer| consumer.reader.known_end(partition))
            .max()
    }

    /// Closes the consumers in the background, because closing blocks and nothing depends on it.
    pub fn close(self) {
        tokio::task::spawn_blocking(|| drop(self));
    }
}

impl PriorityReader {
    pub fn stop(&mut self, partitions: &[Partition]) -> Result<(), Error> {
        for partition in partitions {
            self.positions.remove(partition);
        }
        self.reader.stop(partitions)
    }
}
