//! Tests that at-most-once releases little at a time, and that only what it has released is in
//! doubt after a loss of Redis.

use offramp_core::{
    Decisions, Delivery, Event, IndexEntry, JournalFollower, Lane, Offset, Offsets, Order, Outcome,
    PartitionCheckpoint, Release, RunOrder, Scheduler, SchedulerSettings, Snapshot, Timestamp,
    Token, UnfinishedOffsets,
};

use crate::queue::{TestQueue, message, settings, staged};

/// A queue, with a committer that confirms each request and follows the journal.
struct Gated {
    queue: TestQueue,
    follower: JournalFollower,
    published: Vec<Offset>,
}

fn once(order: Order) -> SchedulerSettings {
    SchedulerSettings { delivery: Delivery::AtMostOnce, ..settings(order) }
}

impl Gated {
    fn new(settings: SchedulerSettings, entries: impl Iterator<Item = IndexEntry>) -> Self {
        let (follower, published) = Default::default();
        let mut gated = Self { queue: TestQueue::new(settings), follower, published };
        let decisions = gated.queue.stage(&Vec::from_iter(entries));
        assert_eq!(decisions.runs, [], "nothing runs before its release");
        gated.store(decisions);
        gated
    }

    fn store(&mut self, decisions: Decisions) {
        self.published.extend(self.queue.runs(&decisions).into_iter().flat_map(|run| run.1));
        decisions.journal.into_iter().for_each(|entry| self.follower.apply(entry));
        if let Some(request) = decisions.progress.last().and_then(|of| of.release_request) {
            self.queue.handle(Event::Released(Release { partition: staged(0).partition, request }));
            self.wait(1);
        }
    }

    fn wait(&mut self, millis: u64) {
        let decisions = self.queue.wait(millis);
        self.store(decisions);
    }

    fn saved(&self) -> PartitionCheckpoint {
        (*self.follower.state(&staged(0).partition, &UnfinishedOffsets::default()).unwrap()).clone()
    }

    fn in_doubt(&self) -> Vec<Offset> {
        self.saved().in_doubt.ranges().iter().cloned().flatten().collect()
    }
}

#[test]
fn a_release_passes_a_hot_keys_backlog_and_delayed_messages_without_putting_them_in_doubt() {
    let entries = (0..1_000).map(|offset| match offset {
        500..600 => IndexEntry { key: offset as u64, due: Timestamp(u64::MAX), ..message(offset) },
        999 => IndexEntry { key: 2, ..message(offset) },
        _ => message(offset),
    });
    let mut gated = Gated::new(once(Order::Key), entries);
    (0..10).for_each(|_| gated.wait(200));
    assert_eq!((gated.in_doubt(), &gated.published[..]), (vec![0, 999], &[0, 999][..]));
    assert_eq!(gated.saved().unfinished.commit(), 1_000);
}

#[test]
fn what_is_in_doubt_follows_the_handlers_pace() {
    let mut gated = Gated::new(once(Order::None), (0..1_000).map(message));
    let mut done = 0;
    // The handler finishes 100 messages a second.
    while done < 1_000 {
        for &offset in gated.published[done..].iter().take(10) {
            gated.queue.report(offset, Outcome::Done);
            done += 1;
        }
        gated.wait(100);
        assert!(gated.in_doubt().len() <= 100, "{:?}", gated.in_doubt());
    }
    assert!(gated.queue.now.0 < 1_000_011_000, "the releases have held the handler back");
}

#[test]
fn an_idle_worker_gets_a_release_only_if_its_lane_is_really_empty() {
    let mut gated = Gated::new(once(Order::None), (0..1_000).map(message));
    for (front, expected) in [(Some(RunOrder { position: 0, first_offset: 0 }), 32), (None, 64)] {
        gated.queue.handle(Event::WorkersIdle);
        gated.queue.handle(Event::LanesObserved(Box::new(std::array::from_fn(|_| front))));
        gated.wait(1);
        assert_eq!(gated.in_doubt().len(), expected);
    }
}

#[test]
fn the_confirmation_of_another_request_releases_nothing() {
    let mut queue = TestQueue::new(once(Order::None));
    let request = queue.stage(&[message(0)]).progress[0].release_request.unwrap();
    let release = |request| Event::Released(Release { partition: staged(0).partition, request });
    queue.handle(release(Token(request.0 + 1)));
    assert_eq!(queue.decide().runs, []);
    queue.handle(release(request));
    assert_eq!(queue.decide().runs.len(), 1);
}

#[test]
fn after_a_loss_only_the_released_messages_become_dead_letters() {
    let unfinished = UnfinishedOffsets { committed_ahead: 4, ..staged(0).unread };
    let in_doubt = Offsets::from(vec![0..1, 3..4]);
    let state = PartitionCheckpoint { in_doubt, ..unfinished.clone().into() };
    let mut position = staged(0);
    position.unread = unfinished;
    let restored = vec![(position.partition.clone(), state)];
    let snapshot = Snapshot { partitions: vec![position], restored, ..Snapshot::default() };
    let mut queue = TestQueue::new(once(Order::None));
    queue.scheduler = Scheduler::load(once(Order::None), (snapshot, []), 1, queue.now);
    let index = queue.index(&[0, 1, 2, 3, 4].map(message));
    queue.announce(UnfinishedOffsets { committed_ahead: 4, ..staged(5).unread }, vec![index]);
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(Lane::Dead, vec![0, 3])]);
}
