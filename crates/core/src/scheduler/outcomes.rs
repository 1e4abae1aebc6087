//! What outcomes, lost workers and operators do to a message.

use std::time::Duration;

use super::messages::{At, Messages, State};
use super::{Recall, Scheduler, Traced, Wait};
use crate::{
    Action, Delivery, Fate, Lane, Offset, OnFailure, Outcome, Partition, Reason, Report, Run,
    Timestamp,
};

/// A message that may have been running during this many losses of a worker runs alone from then on.
const SUSPICIOUS_LOSSES: u8 = 2;
/// How much of an error is kept while the message is retried, and once it is given up.
const RETRY_ERROR_BYTES: usize = 256;
const FINAL_ERROR_BYTES: usize = 1024;

impl Messages {
    pub(super) fn runs_alone(&self, at: At) -> bool {
        self.note(at).is_some_and(|note| note.losses >= SUSPICIOUS_LOSSES)
    }
}

impl Scheduler {
    pub(super) fn report(&mut self, report: &Report, now: Timestamp) {
        self.totals.handled += report.handled;
        self.totals.busy = self.totals.busy.saturating_add(report.busy);
        for &(message, started) in &report.starts {
            let wait = self.messages.find_out(message).and_then(|at| self.wait(at, started));
            self.decisions.waits.extend(wait);
        }
        for message in report.done() {
            match self.messages.find_out(message) {
                Some(at) => self.finish(at, report.letters, now),
                None => self.settle_old_claim(message, now),
            }
        }
        for (message, outcome) in report.others() {
            match self.messages.find_out(*message) {
                Some(at) => {
                    self.judge(at, outcome, now);
                    self.put_back(at, now);
                }
                None => self.settle_old_claim(*message, now),
            }
        }
    }

    pub(super) fn revoke(&mut self, run: &Run, now: Timestamp) {
        let outlives_worker = self.settings.settling.outlives_worker;
        let last_heard = Timestamp(now.0.saturating_sub(self.settings.lease.as_millis() as u64));
        for ticket in &run.tickets {
            let message = run.message(ticket);
            let Some(at) = self.messages.find_out(message) else {
                if !outlives_worker {
                    self.settle_old_claim(message, now);
                }
                continue;
            };
            if let Some(chain) = self.chain_of(at).filter(|_| run.header.ordered) {
                let (index, entry) =
                    (&self.messages.batch(at.batch).index, self.messages.entry(at));
                self.chains.get_mut(chain).one_by_one_below = entry.offset + 1;
                if outlives_worker && !ticket.follows {
                    self.unsettled.insert(Self::claim_of(index, entry, last_heard));
                }
            }
            if self.messages.prospects(at).0 == Fate::Open {
                if self.settings.delivery == Delivery::AtMostOnce {
                    self.give_up(at, Reason::Unknown, "its worker was lost after claiming it", now);
                } else if run.header.alone {
                    let error = "its worker was lost while this message ran alone";
                    self.fail(at, Reason::Crashed, None, error, now);
                } else if !ticket.follows {
                    self.messages.note_mut(at).losses += 1;
                }
            }
            self.put_back(at, now);
        }
    }

    pub(super) fn take_back(&mut self, run: &Run, now: Timestamp) {
        for message in run.messages() {
            match self.messages.find_out(message) {
                Some(at) => self.put_back(at, now),
                None => self.settle_old_claim(message, now),
            }
        }
    }

    pub(super) fn command(
        &mut self,
        partition: &Partition,
        offset: Offset,
        action: Action,
        now: Timestamp,
    ) {
        let Some(at) = self.find(partition, offset) else { return };
        let state = self.messages.state(at);
        match (action, self.messages.prospects(at).0) {
            (Action::Retry, _) if self.messages.batch(at.batch).index.is_stub(at.slot) => return,
            (Action::Retry, _) if matches!(state, State::Parked | State::Held) => {
                let note = self.messages.note_mut(at);
                (note.fate, note.due, note.unreceipted) = (Fate::Open, now, false);
            }
            (Action::Retry, _) | (Action::DeadLetter, Fate::Dead(_)) => return,
            (Action::DeadLetter, fate) => {
                let note = self.messages.note_mut(at);
                let reason = if let Fate::Held(reason) = fate { reason } else { Reason::Rejected };
                (note.fate, note.due, note.failed_at) = (Fate::Dead(reason), Timestamp(0), now);
                if note.error.is_empty() {
                    note.error = "given up by an operator".to_owned();
                }
            }
        }
        if state.is_out() {
            // It meets its fate when it comes back, unless it is running and succeeds.
            for priority in self.settings.rules.priorities() {
                self.decisions.recall(Recall { lane: Lane::Work(priority), turn: None });
            }
        } else {
            self.place(at, State::Behind, now);
        }
    }

    pub(super) fn finish(&mut self, at: At, letters: bool, now: Timestamp) {
        *if letters { &mut self.totals.dead } else { &mut self.totals.done } += 1;
        self.return_to_chain(at, true);
        let batch = self.messages.batch_mut(at.batch);
        batch.last_finish = now;
        if !batch.index.traces.is_empty() {
            self.decisions.finished_traces.extend(self.traced(at, now));
        }
        self.messages.set(at, State::Finished);
    }

    fn put_back(&mut self, at: At, now: Timestamp) {
        if self.messages.batch(at.batch).succeeded_late.contains(&at.slot) {
            return self.finish(at, false, now);
        }
        self.return_to_chain(at, false);
        self.messages.batch_mut(at.batch).returned = true;
        self.place(at, State::Blocked, now);
    }

    /// Writes an outcome other than success into the message's history.
    fn judge(&mut self, at: At, outcome: &Outcome, now: Timestamp) {
        match (outcome, self.messages.prospects(at).0) {
            (Outcome::Cancelled, Fate::Open) if self.settings.delivery == Delivery::AtMostOnce => {
                self.give_up(at, Reason::Unknown, "its call was cancelled", now);
            }
            (Outcome::Done | Outcome::Returned | Outcome::Cancelled, _) => {}
            // An older edition was deleted on purpose.
            (Outcome::Missing { edition }, _) => {
                self.decisions.lost |= *edition == self.messages.batch(at.batch).index.id.edition;
            }
            // Its dead letter could not be written. The history stays that of the message.
            (Outcome::Busy { after, .. }, Fate::Dead(_)) => {
                self.messages.note_mut(at).due = now + after.unwrap_or(Duration::from_secs(1));
            }
            // The answer to another ticket says nothing of a receipt, so that one is asked anew.
            (Outcome::Reject { .. }, Fate::Dead(_))
                if self.messages.state(at) == State::Doubted =>
            {
                self.messages.note_mut(at).unreceipted = true;
            }
            (_, Fate::Dead(_) | Fate::Held(_)) => {}
            (Outcome::Retry { after, error }, Fate::Open) => {
                self.messages.note_mut(at).busy_at = None;
                self.fail(at, Reason::Exhausted, *after, error, now);
            }
            (Outcome::Busy { after, error }, Fate::Open) => {
                let done = self.totals.done;
                // Busy again although others got through: that is this message's own doing.
                if self.messages.note_mut(at).busy_at.replace(done).is_some_and(|then| done > then)
                {
                    self.fail(at, Reason::Exhausted, *after, error, now);
                } else {
                    self.postpone(at, *after, error, now);
                }
            }
            (Outcome::Unreached { error }, Fate::Open) => {
                self.messages.note_mut(at).busy_at.get_or_insert(u64::MAX);
                self.postpone(at, None, error, now);
            }
            (Outcome::Reject { error }, Fate::Open) => {
                self.spend_attempt(at);
                self.give_up(at, Reason::Rejected, error, now);
            }
        }
    }

    fn spend_attempt(&mut self, at: At) -> u32 {
        self.totals.failed += 1;
        let note = self.messages.note_mut(at);
        note.attempts = note.attempts.saturating_add(1);
        note.attempts
    }

    fn fail(
        &mut self,
        at: At,
        reason: Reason,
        after: Option<Duration>,
        error: &str,
        now: Timestamp,
    ) {
        let attempts = self.spend_attempt(at);
        if self.settings.retry.is_exhausted(attempts) {
            self.give_up(at, reason, error, now);
        } else {
            self.postpone(at, after, error, now);
        }
    }

    fn postpone(&mut self, at: At, after: Option<Duration>, error: &str, now: Timestamp) {
        let note = self.messages.note_mut(at);
        let retry = &self.settings.retry;
        let wait =
            retry.granted(after).unwrap_or_else(|| retry.wait(note.attempts, self.random.f64()));
        // `now` is rounded down, and the wait must not end early.
        note.due = now + wait + Duration::from_millis(1);
        (note.failed_at, note.error) = (now, shorten(error, RETRY_ERROR_BYTES));
    }

    pub(super) fn give_up(&mut self, at: At, reason: Reason, error: &str, now: Timestamp) {
        let note = self.messages.note_mut(at);
        note.fate = match self.settings.retry.on_failure {
            OnFailure::DeadLetter => Fate::Dead(reason),
            OnFailure::Hold => Fate::Held(reason),
        };
        (note.due, note.failed_at, note.error) =
            (Timestamp(0), now, shorten(error, FINAL_ERROR_BYTES));
    }

    fn traced(&self, at: At, time: Timestamp) -> Option<Traced> {
        let index = &self.messages.batch(at.batch).index;
        let (context, offset) = (*index.traces.get(&at.slot)?, self.messages.entry(at).offset);
        Some(Traced { context, partition: index.partition.clone(), offset, at: time })
    }

    fn wait(&self, at: At, until: Timestamp) -> Option<Wait> {
        let (attempts, failed_at) = self
            .messages
            .note(at)
            .map_or((0, Timestamp(0)), |note| (note.attempts, note.failed_at));
        let since = failed_at.max(self.messages.batch(at.batch).index.staged_at).min(until);
        let (attempt, priority) = (attempts.saturating_add(1), self.messages.priority(at));
        Some(Wait { began: self.traced(at, since)?, until, attempt, priority })
    }
}

/// Drops the middle: an error starts with what failed and ends with the handler's last words.
fn shorten(error: &str, limit: usize) -> String {
    if error.len() <= limit {
        return error.to_owned();
    }
    let head = error.floor_char_boundary(limit / 4);
    let tail = error.ceil_char_boundary(error.len() - (limit - head - '…'.len_utf8()));
    format!("{}…{}", &error[..head], &error[tail..])
}
