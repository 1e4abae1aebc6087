//! The fixture of these tests: a scheduler with one partition, whose messages are named by offset.

use std::collections::BTreeMap;
use std::time::Duration;

use offramp_core::{
    Action, BatchId, BatchIndex, Command, Decisions, Delivery, Event, IndexEntry, IngestPosition,
    Lane, MessageRef, Offset, OnFailure, Order, Outcome, Partition, PayloadId, Priority,
    PriorityRules, Report, RetryPolicy, Scheduler, SchedulerSettings, Selector, Settling, Snapshot,
    Timestamp, Token, TopicId, UnfinishedOffsets,
};

use crate::cursors::TOPIC;

pub const HIGH: Priority = Priority(0);
pub const NORMAL: Priority = Priority(1);

pub struct TestQueue {
    pub scheduler: Scheduler,
    pub now: Timestamp,
    pub messages: BTreeMap<Offset, MessageRef>,
    batches: u64,
}

pub fn rules() -> PriorityRules {
    PriorityRules {
        levels: ["high", "normal", "low"].map(String::from).into(),
        default: NORMAL,
        ..PriorityRules::default()
    }
}

/// Settings with three attempts, and the default `on_failure` for the given order.
pub fn settings(order: Order) -> SchedulerSettings {
    let (backoff, lease) = (Duration::from_secs(1), Duration::from_secs(10));
    let holds = matches!(order, Order::Key | Order::Partition);
    let on_failure = if holds { OnFailure::Hold } else { OnFailure::DeadLetter };
    let max_retry_after = Duration::from_secs(3600);
    let retry =
        RetryPolicy { max_attempts: 3, backoff, max_backoff: backoff, max_retry_after, on_failure };
    SchedulerSettings {
        rules: rules(),
        order,
        retry,
        lease,
        settling: Settling { settle: lease, outlives_worker: false },
        weights: None,
        min_window: SchedulerSettings::DEFAULT_MIN_WINDOW,
        rate_limited: false,
        delivery: Delivery::AtLeastOnce,
    }
}

/// A normal message of 1,000 bytes. All have the same key.
pub fn message(offset: Offset) -> IndexEntry {
    IndexEntry { offset, key: 1, due: Timestamp(0), bytes: 1_000, ordinal: 0, priority: NORMAL }
}

pub fn staged(next: Offset) -> IngestPosition {
    IngestPosition {
        partition: Partition::new(TOPIC, 0),
        epoch: Token(1),
        unstaged: UnfinishedOffsets::at(next, 0, TopicId::default()),
        more_coming: false,
        unknown_priorities: 0,
    }
}

impl TestQueue {
    pub fn new(settings: SchedulerSettings) -> Self {
        let now = Timestamp(1_000_000_000);
        let scheduler = Scheduler::load(settings, Snapshot::default(), 1, now);
        Self { scheduler, now, messages: BTreeMap::new(), batches: 0 }
    }

    pub fn index(&mut self, entries: &[IndexEntry]) -> BatchIndex {
        self.batches += 1;
        BatchIndex {
            id: PayloadId { batch: BatchId(self.batches), revision: 0 },
            partition: Partition::new(TOPIC, 0),
            epoch: Token(1),
            rules_hash: 0,
            levels: rules().levels,
            account: "normal".into(),
            staged_at: self.now,
            entries: entries
                .iter()
                .zip(0..)
                .map(|(entry, ordinal)| IndexEntry { ordinal, ..*entry })
                .collect(),
            invalid: BTreeMap::new(),
            traces: BTreeMap::new(),
        }
    }

    pub fn announce(&mut self, unfinished: UnfinishedOffsets, batches: Vec<BatchIndex>) {
        for index in &batches {
            let name = |of: &IndexEntry| {
                (of.offset, MessageRef { batch: index.id.batch, ordinal: of.ordinal })
            };
            self.messages.extend(index.entries.iter().map(name));
        }
        self.handle(Event::Staged(IngestPosition { unstaged: unfinished, ..staged(0) }, batches));
    }

    pub fn stage(&mut self, entries: &[IndexEntry]) -> Decisions {
        let index = self.index(entries);
        self.announce(staged(entries[entries.len() - 1].offset + 1).unstaged, vec![index]);
        self.decide()
    }

    pub fn report(&mut self, offset: Offset, outcome: Outcome) {
        let mut report = Report { handled: 1, ..Report::default() };
        report.push(self.messages[&offset], outcome);
        self.handle(Event::Reported(report));
    }

    pub fn command(&mut self, offset: Offset, action: Action) -> Decisions {
        self.handle(Event::Command(Command {
            id: Token(1),
            selector: Selector::Message { partition: Partition::new(TOPIC, 0), offset },
            action,
        }));
        self.decide()
    }

    pub fn handle(&mut self, event: Event) {
        self.scheduler.handle(event, self.now);
    }

    pub fn decide(&mut self) -> Decisions {
        self.scheduler.take_decisions(self.now)
    }

    pub fn wait(&mut self, millis: u64) -> Decisions {
        self.now.0 += millis;
        self.decide()
    }

    /// The lane and the offsets of each run.
    pub fn runs(&self, decisions: &Decisions) -> Vec<(Lane, Vec<Offset>)> {
        let offsets: BTreeMap<_, _> =
            self.messages.iter().map(|(offset, of)| (*of, *offset)).collect();
        let runs = decisions.runs.iter();
        runs.map(|run| (run.header.lane, run.messages().map(|of| offsets[&of]).collect())).collect()
    }
}
