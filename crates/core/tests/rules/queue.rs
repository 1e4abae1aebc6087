//! A scheduler with one partition, whose messages are called by their offsets.

use std::collections::BTreeMap;
use std::time::Duration;

use offramp_core::{
    Action, BatchId, Decisions, Delivery, Entry, Event, Index, Lane, MessageRef, Offset, OnFailure,
    Order, Outcome, Partition, PayloadId, Priority, Report, RetryPolicy, Rules, Scheduler,
    Settings, Settling, Snapshot, Staged, Standing, Timestamp, Token, TopicId,
};

use crate::cursors::TOPIC;

pub const HIGH: Priority = Priority(0);
pub const NORMAL: Priority = Priority(1);

pub struct Queue {
    pub scheduler: Scheduler,
    pub now: Timestamp,
    pub messages: BTreeMap<Offset, MessageRef>,
    batches: u64,
}

pub fn rules() -> Rules {
    Rules {
        levels: ["high", "normal", "low"].map(String::from).into(),
        default: NORMAL,
        ..Rules::default()
    }
}

/// Three attempts, and then the default for that order.
pub fn settings(order: Order) -> Settings {
    let (backoff, lease) = (Duration::from_secs(1), Duration::from_secs(10));
    let holds = matches!(order, Order::Key | Order::Partition);
    let on_failure = if holds { OnFailure::Hold } else { OnFailure::DeadLetter };
    let max_retry_after = Duration::from_secs(3600);
    let retry =
        RetryPolicy { max_attempts: 3, backoff, max_backoff: backoff, max_retry_after, on_failure };
    Settings {
        rules: rules(),
        order,
        retry,
        lease,
        settling: Settling { settle: lease, outlives_worker: false },
        weighted: false,
        rate_limited: false,
        delivery: Delivery::AtLeastOnce,
    }
}

/// A normal message of 1,000 bytes. All have the same key.
pub fn message(offset: Offset) -> Entry {
    Entry { offset, key: 1, due: Timestamp(0), bytes: 1_000, slot: 0, priority: NORMAL }
}

pub fn staged(next: Offset) -> Staged {
    Staged {
        partition: Partition::new(TOPIC, 0),
        opening: Token(1),
        standing: Standing::at(next, 0, TopicId::default()),
        more_coming: false,
        unknown_priorities: 0,
    }
}

impl Queue {
    pub fn new(settings: Settings) -> Self {
        let now = Timestamp(1_000_000_000);
        let scheduler = Scheduler::load(settings, Snapshot::default(), 1, now);
        Self { scheduler, now, messages: BTreeMap::new(), batches: 0 }
    }

    pub fn index(&mut self, entries: &[Entry]) -> Index {
        self.batches += 1;
        Index {
            id: PayloadId { batch: BatchId(self.batches), edition: 0 },
            partition: Partition::new(TOPIC, 0),
            opening: Token(1),
            labelling: 0,
            levels: rules().levels,
            account: "normal".into(),
            staged_at: self.now,
            entries: entries
                .iter()
                .zip(0..)
                .map(|(entry, slot)| Entry { slot, ..*entry })
                .collect(),
            invalid: BTreeMap::new(),
            traces: BTreeMap::new(),
        }
    }

    pub fn announce(&mut self, standing: Standing, batches: Vec<Index>) {
        for index in &batches {
            let name =
                |of: &Entry| (of.offset, MessageRef { batch: index.id.batch, slot: of.slot });
            self.messages.extend(index.entries.iter().map(name));
        }
        self.handle(Event::Staged(Staged { standing, ..staged(0) }, batches));
    }

    pub fn stage(&mut self, entries: &[Entry]) -> Decisions {
        let index = self.index(entries);
        self.announce(staged(entries[entries.len() - 1].offset + 1).standing, vec![index]);
        self.decide()
    }

    pub fn report(&mut self, offset: Offset, outcome: Outcome) {
        let mut report = Report::default();
        report.push(self.messages[&offset], outcome);
        self.handle(Event::Reported(report));
    }

    pub fn command(&mut self, offset: Offset, action: Action) -> Decisions {
        self.handle(Event::Command { partition: Partition::new(TOPIC, 0), offset, action });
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
