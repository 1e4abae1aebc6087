//! The prioritizer's state machine: events and the time go in, decisions and the next deadline come
//! out.
//!
//! The state lives in the parts, none of which knows the [`Scheduler`]. It passes each event to the
//! parts that it concerns, and hands a message from one part to the next.
//!
//! A run is a list of messages that is published for workers to claim.

mod batch;
mod batch_storage;
mod commit_gate;
mod decisions;
mod dispatcher;
mod events;
#[cfg(test)]
mod fixtures;
mod holds;
mod inputs;
mod journal;
mod key_order;
mod message_state;
mod message_table;
mod parked;
mod partitions;
mod placement;
mod progress;
mod restored;
mod retry;
mod spans;
mod unsettled;
mod view;

use std::collections::BTreeSet;

use foldhash::HashSet;

use self::batch_storage::BatchStorage;
use self::commit_gate::CommitGate;
pub use self::decisions::{BatchCopy, ClaimLimits, Decisions, Recall, WaitSpan};
use self::dispatcher::{DispatchContext, Dispatcher};
use self::holds::Holds;
pub use self::inputs::{SchedulerSettings, Snapshot};
use self::journal::Journal;
use self::key_order::KeyOrder;
use self::message_state::MessageState;
use self::message_table::MessageTable;
use self::partitions::PartitionHandle;
use self::progress::ProgressSchedule;
use self::restored::Restored;
use self::unsettled::UnsettledCalls;
pub use self::view::MessageView;
use crate::{Delivery, Event, IngestPosition, MessageRef, SettledCall, Timestamp, Token, Totals};

/// Decides what may run next in one queue.
#[derive(Debug)]
pub struct Scheduler {
    settings: SchedulerSettings,
    random: fastrand::Rng,
    table: MessageTable,
    keys: KeyOrder,
    holds: Holds,
    unsettled: UnsettledCalls,
    /// Only under at-most-once.
    gate: Option<CommitGate>,
    dispatcher: Dispatcher,
    storage: BatchStorage,
    progress: ProgressSchedule,
    journal: Journal,
    totals: Totals,
    /// See [`crate::Summary::version`].
    version: u64,
    /// What has been decided since the last [`Self::take_decisions`].
    decisions: Decisions,
}

impl Scheduler {
    pub fn load(
        settings: SchedulerSettings,
        snapshot: Snapshot,
        seed: u64,
        now: Timestamp,
    ) -> Self {
        let mut scheduler = Self {
            random: fastrand::Rng::with_seed(seed),
            table: MessageTable::default(),
            keys: KeyOrder::new(&settings),
            holds: Holds::new(snapshot.pauses),
            unsettled: UnsettledCalls::new(&settings, snapshot.unsettled),
            gate: (settings.delivery == Delivery::AtMostOnce).then(CommitGate::default),
            dispatcher: Dispatcher::new(&settings),
            storage: BatchStorage::default(),
            progress: ProgressSchedule::default(),
            journal: Journal::default(),
            totals: snapshot.summary.totals,
            version: snapshot.summary.version,
            decisions: Decisions::default(),
            settings,
        };
        for position in snapshot.partitions {
            // Unknown priorities were counted when the inbox first told of this position.
            scheduler.on_staged(IngestPosition { unknown_priorities: 0, ..position }, vec![], now);
        }
        for (partition, state) in snapshot.restored {
            if let Some(partition) = scheduler.table.partitions.find(&partition) {
                let opened = &mut scheduler.table.partitions[partition];
                if state.unfinished.furthest() > state.unfinished.position() {
                    opened.newest_finished = state.unfinished.furthest() - 1;
                }
                opened.restored = Some(Restored::new(state));
            }
        }

        let mut in_runs: HashSet<MessageRef> = snapshot.claimed.into_iter().collect();
        in_runs.extend(snapshot.inbox.iter().flat_map(Event::messages));
        // A batch that the inbox announces is added when that event is handled, to keep the order.
        let announced = snapshot.inbox.iter().flat_map(Event::batches);
        let announced: HashSet<_> = announced.map(|index| index.id.batch).collect();
        let mut batches = snapshot.batches;
        batches.retain(|(index, _)| !announced.contains(&index.id.batch));
        batches.sort_by_key(|(index, _)| index.entries.first().map(|entry| entry.offset));
        scheduler.decisions.batch_lost = batches.len() as u64 != snapshot.summary.batches;
        batches.into_iter().for_each(|batch| scheduler.add_batch(batch, false, &in_runs, now));
        snapshot.inbox.into_iter().for_each(|event| scheduler.handle(event, now));
        scheduler
    }

    pub fn handle(&mut self, event: Event, now: Timestamp) {
        match event {
            Event::Staged(position, batches) => self.on_staged(position, batches, now),
            Event::Reported(report) => self.on_report(&report, now),
            Event::Revoked(claim) => self.on_worker_lost(&claim, now),
            Event::Recalled(run) => self.on_recalled(&run, now),
            Event::Released(release) => self.on_release(&release, now),
            // A worker that has only outrun the dispatcher needs no further release.
            Event::WorkersIdle if self.dispatcher.has_backlog() => {}
            Event::WorkersIdle => self.gate.iter_mut().for_each(CommitGate::note_idle_worker),
            Event::Unsettled(call) => self.on_unsettled(call),
            Event::Settled(SettledCall { id, succeeded }) => self.settle(id, succeeded, now),
            Event::Command(command) => {
                let reply = self.on_command(&command, now);
                self.decisions.replies.push((command.id, reply));
            }
            Event::JournalMissed => {
                self.journal.restart();
                self.report_all_progress();
            }
            Event::ParkedQuery(query) => {
                let page = parked::page(&self.table, &query, now);
                self.decisions.parked_pages.push((query.id, page));
            }
            Event::PausesChanged(pauses) => self.on_pauses(pauses, now),
            Event::SettingsChanged(settings) => self.on_settings(*settings, now),
            Event::LanesObserved(fronts) => {
                self.dispatcher.observe(&fronts, now);
                self.gate.iter_mut().for_each(|gate| gate.observe(&fronts));
            }
        }
    }

    /// Everything that must be stored, in one step with dropping the events that led to it.
    pub fn take_decisions(&mut self, now: Timestamp) -> Decisions {
        self.advance(now);
        let mut decisions = std::mem::take(&mut self.decisions);
        // Batches are copied before anything is published, so that runs name the new revisions.
        let changed = self.storage.store_changes(&mut self.table, &mut decisions, now);
        self.progress.note_changes(changed);
        let Self { table, keys, unsettled, settings, .. } = self;
        let mut cx = DispatchContext { table, keys, unsettled, rules: &settings.rules };
        self.dispatcher.dispatch(&mut cx, &mut decisions, now);

        let mut requests = BTreeSet::new();
        if let Some(gate) = &mut self.gate {
            if !decisions.runs.is_empty() {
                gate.note_published();
            }
            let id = Token(self.random.u64(1..));
            requests = gate.request_releases((table, keys), id, self.totals.handled, now);
            self.version += requests.len() as u64;
        }
        for partition in self.progress.take_due(requests, self.table.batch_count(), now) {
            self.report_progress(partition, &mut decisions);
        }
        decisions.unsettled = self.unsettled.take_changes();
        (decisions.summary.totals, decisions.summary.version) = (self.totals, self.version);
        decisions.summary.batches = self.table.batch_count();
        decisions.summary.priorities = self.table.priority_counts(&self.settings.rules);
        decisions
    }

    /// When [`Self::take_decisions`] has something new to say, even if no event arrives.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let deadlines = [
            self.holds.next_deadline(),
            self.unsettled.next_deadline().map(|(deadline, _)| deadline),
            self.dispatcher.next_deadline(),
            self.gate.as_ref().and_then(CommitGate::next_deadline),
            self.storage.next_deadline(),
            self.progress.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Brings each message's state up to date with the time. It frees, copies and publishes
    /// nothing, so [`Self::view`] afterwards still describes what Redis holds.
    pub fn advance(&mut self, now: Timestamp) {
        while let Some(message) = self.holds.pop_due(&self.table, now) {
            self.place(message, MessageState::BehindParked, now);
        }
        while let Some((_, id)) = self.unsettled.next_deadline().filter(|(due, _)| *due <= now) {
            self.settle(id, false, now);
        }
        let changes = self.keys.advance(&mut self.table, &self.unsettled);
        for (message, priority) in changes.ready {
            self.dispatcher.offer(&self.table, message, priority);
        }
        changes.recalls.into_iter().for_each(|recall| self.dispatcher.recall(recall));
        if let Some(gate) = &mut self.gate {
            for (message, priority) in changes.awaiting_commit {
                gate.note_runnable(&self.table, message, priority);
            }
        }
    }

    pub fn view(&self) -> MessageView<'_> {
        let Self { table, keys, holds, unsettled, settings, .. } = self;
        MessageView { table, keys, holds, unsettled, rules: &settings.rules }
    }

    /// Puts all outstanding progress into the next decisions, for a last commit.
    pub fn hurry_progress(&mut self) {
        self.progress.hurry();
    }

    /// The losses of Redis's state for which ordered messages still wait, with the time of each.
    pub fn unsettled_losses(&self) -> Vec<(Token, Timestamp)> {
        self.unsettled.losses().map(|call| (call.id, call.since)).collect()
    }
}

/// What the committer is told.
impl Scheduler {
    fn report_all_progress(&mut self) {
        self.progress.note_changes(self.table.partitions.handles());
        self.progress.hurry();
    }

    fn report_progress(&mut self, partition: PartitionHandle, decisions: &mut Decisions) {
        let state = &mut self.table.partitions[partition];
        let unstaged = &state.position.unstaged;
        let dropped =
            state.restored.as_mut().map(|of| of.drop_passed(unstaged)).unwrap_or_default();
        if state.restored.take_if(|restored| restored.is_used_up(unstaged)).is_some() {
            decisions.restored.push(state.position.partition.clone());
        }
        let gate = self.gate.as_ref().map(|gate| gate.state(partition));
        let exact = progress::exact_state(&self.table, partition, gate.as_ref(), self.version);
        self.progress.note_ranges(exact.unfinished.range_count());
        let progress = progress::of_partition(&self.view(), (partition, &exact), gate.as_ref());
        decisions.progress.push(progress);
        let id = Token(self.random.u64(..));
        decisions.journal.push(self.journal.entry(
            &mut self.table,
            (partition, exact),
            dropped,
            id,
        ));
    }
}
