//! The events that a program can listen for. A worker never talks to Kafka, so it finds changes to
//! partitions by polling Redis and comparing each snapshot with the one before.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use offramp_config::Queue;
use offramp_core::Partition;
use offramp_protocol::Confirmed;
use offramp_store::Store;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::failure::catch_panic_sync;
use crate::Message;

/// What [`Worker::on_event`](crate::Worker::on_event) reports.
///
/// No worker owns a partition, so every worker gets events for all the queue's partitions. It polls
/// about once a second, and changes in between are merged. `position` is always the lowest offset
/// that was unfinished at that time.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are the same throughout")]
pub enum Event {
    /// The queue reads this partition. Those that are open when the worker starts come first.
    #[non_exhaustive]
    Opened { topic: String, partition: i32, position: i64 },
    /// Redis no longer has the partition. If Redis lost its data, the partition opens again.
    #[non_exhaustive]
    Closed { topic: String, partition: i32 },
    /// The partition started anew: after a seek, an offset reset or the topic's re-creation.
    #[non_exhaustive]
    Sought { topic: String, partition: i32, position: i64 },
    /// Kafka has confirmed this offset of the group.
    #[non_exhaustive]
    Committed { topic: String, partition: i32, position: i64 },
    /// This worker's outcome of a message came too late to count, so the message may run again.
    #[non_exhaustive]
    Refused { message: Message },
}

pub(super) type Listener = Box<dyn FnMut(&Event) + Send>;

/// Passes partition changes and refused outcomes to the listeners, until `refusals` is closed.
pub(super) async fn report(
    store: Store,
    queue: Arc<Queue>,
    mut refusals: mpsc::Receiver<Vec<Message>>,
    mut listeners: Vec<Listener>,
) {
    let (mut tracker, mut polling) =
        (PartitionTracker::default(), read_snapshots(&store, &queue).boxed());
    loop {
        let events = tokio::select! {
            biased;
            refused = refusals.recv() => match refused {
                Some(all) => all.into_iter().map(|message| Event::Refused { message }).collect(),
                None => return,
            },
            snapshot = &mut polling => {
                polling = sleep(store.heartbeat())
                    .then(|()| read_snapshots(&store, &queue))
                    .boxed();
                // A failed poll yields no events. An outage of Redis closes no partition, and the
                // claim loop already reports it.
                snapshot.map(|snapshot| tracker.update(snapshot)).unwrap_or_default()
            }
        };
        for event in events {
            for listener in &mut listeners {
                let _ = catch_panic_sync(|| {
                    listener(&event);
                    Ok(())
                });
            }
        }
    }
}

#[derive(Clone, Copy)]
struct PartitionSnapshot {
    /// Changes whenever the partition starts anew, as after a seek.
    generation: u32,
    position: i64,
    committed: Option<i64>,
}

async fn read_snapshots(
    store: &Store,
    queue: &Queue,
) -> Option<BTreeMap<Partition, PartitionSnapshot>> {
    let (commits, progress) = tokio::try_join!(store.confirmed(), store.progress()).ok()?;
    let own = progress
        .into_iter()
        .filter(|p| queue.topics.includes(&p.partition.topic, p.partition.number));
    let snapshot = own.map(|progress| {
        let Confirmed { generation, position, .. } = Confirmed::from(&progress.unfinished);
        let commit = commits.get(&progress.partition).filter(|c| c.generation == generation);
        let committed = commit.map(|commit| commit.position);
        (progress.partition, PartitionSnapshot { generation, position, committed })
    });
    Some(snapshot.collect())
}

/// The partitions as of the last successful poll.
#[derive(Default)]
struct PartitionTracker(BTreeMap<Partition, PartitionSnapshot>);

impl PartitionTracker {
    fn update(&mut self, now: BTreeMap<Partition, PartitionSnapshot>) -> Vec<Event> {
        let name = |source: &Partition| (source.topic.to_string(), source.number);
        let gone = self.0.keys().filter(|source| !now.contains_key(source)).map(name);
        let mut events: Vec<_> =
            gone.map(|(topic, partition)| Event::Closed { topic, partition }).collect();
        for (source, &PartitionSnapshot { generation, position, committed }) in &now {
            let (old, (topic, partition)) = (self.0.get(source), name(source));
            let same = old.filter(|old| old.generation == generation);
            match (old, same, topic.clone()) {
                (None, _, topic) => events.push(Event::Opened { topic, partition, position }),
                (_, None, topic) => events.push(Event::Sought { topic, partition, position }),
                _ => {}
            }
            if let Some(position) = committed
                && same.is_none_or(|old| old.committed != committed)
            {
                events.push(Event::Committed { topic, partition, position });
            }
        }
        self.0 = now;
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_of_a_partition_is_one_event() {
        let mut tracker = PartitionTracker::default();
        let mut see = |snapshot: Option<(u32, i64, Option<i64>)>| {
            let snapshot = snapshot.map(|(generation, position, committed)| {
                (Partition::new("t", 0), PartitionSnapshot { generation, position, committed })
            });
            let events = tracker.update(BTreeMap::from_iter(snapshot));
            format!("{events:?}")
                .replace(r#" topic: "t", partition: 0"#, "")
                .replace(", position:", "")
        };
        assert_eq!(see(Some((0, 3, None))), "[Opened { 3 }]");
        assert_eq!(see(Some((0, 9, Some(5)))), "[Committed { 5 }]");
        assert_eq!(see(Some((0, 12, Some(5)))), "[]");
        assert_eq!(see(Some((1, 5, Some(5)))), "[Sought { 5 }, Committed { 5 }]");
        assert_eq!(see(None), "[Closed { }]");
        assert_eq!(see(Some((1, 5, None))), "[Opened { 5 }]");
    }
}
