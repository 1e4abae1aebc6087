//! How the [`Scheduler`] hands a message from one of its parts to the next.
//!
//! A run is a list of messages that is published for workers to claim. A chain is the unfinished
//! messages of one key, which must run in order. A receipt is the row that an exactly-once handler
//! commits together with a message's effect.

use foldhash::HashSet;

use super::Scheduler;
use super::batch_storage;
use super::commit_gate::CommitGate;
use super::holds::Holds;
use super::inputs::SchedulerSettings;
use super::key_order::KeyOrder;
use super::message_state::MessageState;
use super::message_table::MessageHandle;
use super::partitions::PartitionHandle;
use super::retry::RetryRules;
use super::spans;
use super::unsettled::UnsettledCalls;
use crate::{
    BatchIndex, BatchState, Delivery, Disposition, MessageRef, Pauses, Reason, RetryState,
    Timestamp, Token,
};

impl Scheduler {
    /// A batch `is_new` if no prioritizer has taken it in before. Those of its messages that are in
    /// `in_runs` will come back with an event.
    pub(super) fn add_batch(
        &mut self,
        (index, stored): (BatchIndex, Option<BatchState>),
        is_new: bool,
        in_runs: &HashSet<MessageRef>,
        now: Timestamp,
    ) {
        let id = index.id.batch;
        let is_in_run =
            |ordinal| !in_runs.is_empty() && in_runs.contains(&MessageRef { batch: id, ordinal });
        let Some(partition) = self.table.current_partition(&index) else {
            // The partition was opened again, as by a seek, while workers may be running these.
            for entry in index.entries.iter().filter(|entry| is_in_run(entry.ordinal)) {
                self.unsettled.insert_claimed(&index, entry, now);
            }
            return batch_storage::discard(&index, stored.as_ref(), &mut self.decisions);
        };
        let invalid = index.invalid.clone();
        let batch = self.table.insert(partition, (index, stored), &self.settings.rules, now);
        let may_have_past =
            self.gate.is_some() || self.table.partitions[partition].restored.is_some();
        for message in Vec::from_iter(self.table.messages_of(batch)) {
            if is_new && may_have_past {
                self.restore_history(message, now);
            }
            if let Some(invalid) = invalid.get(&message.ordinal)
                && self.table.retry_state(message).is_none()
            {
                self.record(message, now, |rules, state| {
                    rules.give_up(state, Reason::Invalid, &invalid.to_string())
                });
            }
            let waiting = self.keys.add(&mut self.table, message);
            if is_in_run(message.ordinal) {
                self.adopt(message);
                continue;
            }
            self.place(message, waiting, now);
        }
    }

    /// Gives a message the history that it had before its partition was opened.
    fn restore_history(&mut self, message: MessageHandle, now: Timestamp) {
        let (partition, offset) =
            (self.table.batch(message.batch).partition, self.table.entry(message).offset);
        let state = &mut self.table.partitions[partition];
        let may_have_run = self.gate.is_some()
            && offset < state.position.unstaged.committed_ahead
            && state.restored.as_ref().is_none_or(|restored| restored.in_doubt.contains(offset));
        if let Some(history) = state.restored.as_mut().and_then(|of| of.take_history(offset)) {
            self.table.set_retry_state(message, history);
        }
        if may_have_run && self.table.disposition_and_due(message).0 == Disposition::Run {
            let error = "Redis was lost after it may have been handed out";
            self.record(message, now, |rules, state| rules.give_up(state, Reason::Unknown, error));
        }
    }

    /// Works out every message's state again, after the pauses or the settings have changed.
    pub(super) fn place_all(&mut self, pauses: Pauses, now: Timestamp) {
        self.holds = Holds::new(pauses);
        self.keys = KeyOrder::new(&self.settings);
        self.dispatcher.reset(&self.settings);
        self.gate.iter_mut().for_each(CommitGate::forget_waiting);
        self.table.reset_labels(&self.settings.rules);
        self.table.partitions.handles().for_each(|partition| self.note_unread(partition, now));
        for message in Vec::from_iter(self.table.messages()) {
            let waiting = self.keys.add(&mut self.table, message);
            match self.table.state(message) {
                MessageState::DeadLettering | MessageState::CheckingReceipt => {}
                MessageState::Published | MessageState::Following => self.adopt(message),
                _ => self.place(message, waiting, now),
            }
        }
    }

    /// Gives a message that no run names the state that its history calls for, and hands it to the
    /// part that ends that state. An ordered message that could run gets the state `waiting`, and
    /// [`KeyOrder`] decides when it is its turn.
    #[inline]
    pub(super) fn place(&mut self, message: MessageHandle, waiting: MessageState, now: Timestamp) {
        let (table, tracked) = (&self.table, *self.table.get(message));
        let state = match table.disposition_and_due(message) {
            (Disposition::Hold(_), _) => MessageState::Held,
            (Disposition::Run, _) if self.holds.is_paused(table, message) => MessageState::Paused,
            (_, due) if due > now => {
                self.holds.wake_at(due, message);
                MessageState::AwaitingTime
            }
            (Disposition::DeadLetter(_), _) => {
                self.dispatcher.offer_given_up(message);
                match self.may_have_receipt(message) {
                    true => MessageState::CheckingReceipt,
                    false => MessageState::DeadLettering,
                }
            }
            _ if self.gate.as_mut().is_some_and(|gate| gate.keeps_back(table, message)) => {
                MessageState::AwaitingCommit
            }
            _ if tracked.chain.is_some() => waiting,
            _ => {
                self.dispatcher.offer(table, message, tracked.priority);
                MessageState::Ready
            }
        };
        if let (Some(gate), MessageState::AwaitingTime | MessageState::Paused) =
            (&mut self.gate, state)
        {
            gate.withdraw(table, message);
        }
        self.table.set_state(message, state);
        tracked.chain.into_iter().for_each(|chain| self.keys.review(chain));
    }

    /// Gives a state to a message that is in a run which this dispatcher does not know.
    fn adopt(&mut self, message: MessageHandle) {
        self.gate.iter_mut().for_each(|gate| gate.note_released(&self.table, message));
        let state = match (self.table.get(message).chain, self.table.disposition_and_due(message).0)
        {
            (Some(chain), _) => self.keys.adopt_published(chain),
            (None, Disposition::DeadLetter(_)) if !self.may_have_receipt(message) => {
                MessageState::DeadLettering
            }
            (None, _) => MessageState::Published,
        };
        self.table.set_state(message, state);
    }

    /// Finds a message that an event has brought back, which the caller must finish or put back.
    /// `None` for one from before a seek, whose return only shows that its call has ended.
    #[inline]
    pub(super) fn take_from_run(
        &mut self,
        reference: MessageRef,
        was_called: bool,
        now: Timestamp,
    ) -> Option<MessageHandle> {
        let message = self.table.find_in_run(reference);
        match message {
            Some(message) => self.keys.came_back(&self.table, message, was_called),
            None => self.settle(UnsettledCalls::id_of_claimed(reference), false, now),
        }
        message
    }

    #[inline]
    pub(super) fn finish(&mut self, message: MessageHandle, as_dead_letter: bool, now: Timestamp) {
        *if as_dead_letter { &mut self.totals.dead } else { &mut self.totals.done } += 1;
        self.version += 1;
        if let Some(gate) = &mut self.gate {
            gate.withdraw(&self.table, message);
        }
        self.keys.remove(&self.table, message);
        self.decisions.finished_traces.extend(spans::point(&self.table, message, now));
        self.table.batch_mut(message.batch).last_finish = now;
        self.table.set_state(message, MessageState::Finished);
    }

    pub(super) fn put_back(&mut self, message: MessageHandle, now: Timestamp) {
        let batch = self.table.batch_mut(message.batch);
        if batch.succeeded_late.contains(&message.ordinal) {
            return self.finish(message, false, now);
        }
        batch.has_returns = true;
        self.place(message, MessageState::Blocked, now);
    }

    /// Ends the wait for a call whose end was unknown.
    pub(super) fn settle(&mut self, id: Token, succeeded: bool, now: Timestamp) {
        let Some(call) = self.unsettled.remove(id) else { return };
        let Some(of) = &call.of else { return self.keys.review_all() };
        if let Some((partition, key)) = self.unsettled.key_of(&call)
            && let Some(partition) = self.table.partitions.find(&partition)
        {
            self.keys.review_key((partition, key));
        }
        let Some(message) = self.table.find(of.message).filter(|_| succeeded) else { return };
        match self.table.state(message) {
            // Its retry may be running, so it finishes only when that has come back.
            MessageState::Published | MessageState::Following => {
                self.table.batch_mut(message.batch).succeeded_late.push(message.ordinal);
                let recall =
                    self.table.get(message).chain.and_then(|chain| self.keys.recall(chain));
                recall.into_iter().for_each(|recall| self.dispatcher.recall(recall));
            }
            // Kafka may have its dead letter already.
            MessageState::DeadLettering | MessageState::CheckingReceipt => {}
            _ => self.finish(message, false, now),
        }
    }

    /// Replaces a message's history with what the retry rules make of it.
    pub(super) fn record(
        &mut self,
        message: MessageHandle,
        now: Timestamp,
        change: impl FnOnce(&RetryRules, RetryState) -> RetryState,
    ) {
        let SchedulerSettings { retry: policy, delivery, .. } = self.settings;
        let (done_total, jitter) = (self.totals.done, self.random.f64());
        let rules = RetryRules { policy, delivery, now, done_total, jitter };
        let before = self.table.history(message);
        let after = change(&rules, before.clone());
        if after != before {
            self.totals.failed += u64::from(after.attempts - before.attempts);
            self.table.set_retry_state(message, after);
        }
    }

    /// Under exactly-once a message may have had its effect whatever its worker reported, so it
    /// becomes a dead letter only once a worker has seen that it has no receipt.
    fn may_have_receipt(&self, message: MessageHandle) -> bool {
        self.settings.delivery == Delivery::ExactlyOnce
            && !self.table.retry_state(message).is_some_and(|state| state.lacks_receipt)
    }

    pub(super) fn note_unread(&mut self, partition: PartitionHandle, now: Timestamp) {
        let (position, rules) = (&self.table.partitions[partition].position, &self.settings.rules);
        let counts = position.more_coming
            && !rules.topics.is_empty()
            && !self.holds.limits(&position.partition);
        self.dispatcher.set_unread(
            partition,
            counts.then(|| rules.of_topic(&position.partition.topic)),
            now,
        );
    }
}
