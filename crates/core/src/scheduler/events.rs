//! What the [`Scheduler`] does on each kind of event.
//!
//! A run is a list of messages that is published for workers to claim.

use foldhash::HashSet;

use super::Scheduler;
use super::inputs::SchedulerSettings;
use super::message_state::MessageState;
use super::spans;
use crate::{
    Action, BatchIndex, Command, CommandReply, Delivery, Disposition, IngestPosition, Outcome,
    Pauses, Release, Report, Run, Timestamp, UnfinishedOffsets, UnsettledCall,
};

impl Scheduler {
    pub(super) fn on_staged(
        &mut self,
        position: IngestPosition,
        batches: Vec<BatchIndex>,
        now: Timestamp,
    ) {
        let unknown_priorities = position.unknown_priorities;
        if let Some(partition) = self.table.partitions.update(position, now) {
            self.totals.unknown_priorities += unknown_priorities;
            self.progress.note_changes([partition]);
            self.note_unread(partition, now);
        }
        for index in batches {
            self.totals.staged += index.entries.len() as u64;
            self.add_batch((index, None), true, &HashSet::default(), now);
        }
    }

    pub(super) fn on_report(&mut self, report: &Report, now: Timestamp) {
        self.totals.handled += report.handled;
        self.version += report.others.len() as u64;
        self.totals.busy = self.totals.busy.saturating_add(report.busy);
        if !report.letters {
            self.dispatcher.note_report(report, now);
        }
        for &(reference, began) in &report.starts {
            let message = self.table.find_in_run(reference);
            self.decisions.waits.extend(message.and_then(|of| spans::wait(&self.table, of, began)));
        }
        for reference in report.done() {
            if let Some(message) = self.take_from_run(reference, true, now) {
                self.finish(message, report.letters, now);
            }
        }
        for (reference, outcome) in &report.others {
            let Some(message) = self.take_from_run(*reference, outcome.was_called(), now) else {
                continue;
            };
            if let Outcome::Missing { revision } = outcome {
                // An older revision is expected to be gone, since the batch was copied.
                self.decisions.batch_lost |=
                    *revision == self.table.batch(message.batch).index.id.revision;
            } else if outcome.was_called() {
                let is_check = self.table.state(message) == MessageState::CheckingReceipt;
                self.record(message, now, |rules, state| {
                    rules.after_outcome(state, outcome, is_check)
                });
            }
            self.put_back(message, now);
        }
    }

    pub(super) fn on_worker_lost(&mut self, claim: &Run, now: Timestamp) {
        let outlives_worker = self.settings.settling.outlives_worker;
        let last_heard = Timestamp(now.0.saturating_sub(self.settings.lease.as_millis() as u64));
        for entry in &claim.entries {
            // A call from before a seek stays unsettled if a server may still be working on it.
            if outlives_worker && self.table.find_in_run(claim.message(entry)).is_none() {
                continue;
            }
            let Some(message) = self.take_from_run(claim.message(entry), false, now) else {
                continue;
            };
            if let Some(chain) = self.table.get(message).chain.filter(|_| claim.header.ordered) {
                let (index, indexed) =
                    (&self.table.batch(message.batch).index, self.table.entry(message));
                self.keys.worker_lost(chain, indexed.offset);
                if outlives_worker && !entry.follows {
                    self.unsettled.insert_claimed(index, indexed, last_heard);
                }
            }
            let (alone, followed) = (claim.header.alone, entry.follows);
            self.record(message, now, |rules, state| {
                rules.after_lost_worker(state, alone, followed)
            });
            self.put_back(message, now);
        }
    }

    pub(super) fn on_recalled(&mut self, run: &Run, now: Timestamp) {
        for reference in run.messages() {
            if let Some(message) = self.take_from_run(reference, false, now) {
                self.put_back(message, now);
            }
        }
    }

    pub(super) fn on_release(&mut self, release: &Release, now: Timestamp) {
        if let Some(partition) = self.table.partitions.find(&release.partition)
            && let Some(gate) = &mut self.gate
        {
            self.progress.note_changes([partition]);
            for message in gate.confirm(&self.table, partition, release.request) {
                self.table
                    .get(message)
                    .chain
                    .into_iter()
                    .for_each(|of| self.keys.note_released(of, now));
                self.place(message, MessageState::Blocked, now);
            }
        }
    }

    pub(super) fn on_unsettled(&mut self, call: UnsettledCall) {
        // Redis may have gone back to an older state, from which some messages will run again.
        if call.of.is_none() {
            self.version += UnfinishedOffsets::RESTART_STEP;
            self.report_all_progress();
        }
        // A worker cannot tell which messages are exempt from their key's order.
        let staged = call.of.as_ref().and_then(|of| self.table.find(of.message));
        if staged.is_none_or(|message| self.table.get(message).chain.is_some()) {
            self.unsettled.insert(call);
        }
    }

    pub(super) fn on_command(&mut self, command: &Command, now: Timestamp) -> CommandReply {
        let message = self.view().select(&command.selector, command.action)?;
        let state = self.table.state(message);
        let is_needless = match command.action {
            Action::Retry => !matches!(state, MessageState::AwaitingTime | MessageState::Held),
            Action::DeadLetter => {
                matches!(self.table.disposition_and_due(message).0, Disposition::DeadLetter(_))
            }
        };
        if !is_needless {
            self.version += 1;
            self.record(message, now, |rules, history| {
                rules.after_command(history, command.action)
            });
            match state.is_in_run() {
                // The command takes effect when it comes back, unless it is running and succeeds.
                true => self.dispatcher.recall_all(),
                false => self.place(message, MessageState::BehindParked, now),
            }
        }
        Ok(())
    }

    pub(super) fn on_pauses(&mut self, pauses: Pauses, now: Timestamp) {
        // A drain counts on the progress being complete once this event has left the inbox.
        self.report_all_progress();
        if pauses != *self.holds.pauses() {
            self.place_all(pauses, now);
        }
    }

    pub(super) fn on_settings(&mut self, settings: SchedulerSettings, now: Timestamp) {
        self.unsettled.reconfigure(&settings);
        let gate = self.gate.take().unwrap_or_default();
        self.gate = (settings.delivery == Delivery::AtMostOnce).then_some(gate);
        self.settings = settings;
        self.place_all(self.holds.pauses().clone(), now);
    }
}
