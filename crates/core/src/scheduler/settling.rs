//! What the scheduler does when a call's end is unknown, and when it becomes known.

use super::messages::{At, State};
use super::unsettled::{Allowed, UnsettledCalls};
use super::{Recall, Scheduler};
use crate::{CalledMessage, Entry, Index, Lane, MessageRef, Timestamp, Token, UnsettledCall};

impl Scheduler {
    /// The losses of Redis's state for which ordered messages still wait, with the time of each.
    pub fn unsettled_losses(&self) -> Vec<(Token, Timestamp)> {
        self.unsettled.of_every_key().map(|call| (call.id, call.since)).collect()
    }

    pub(super) fn note_unsettled(&mut self, call: UnsettledCall) {
        // A worker cannot tell which messages are exempt from their key's order.
        let staged = call.of.as_ref().and_then(|of| self.messages.find(of.message));
        if staged.is_none_or(|at| self.chain_of(at).is_some()) {
            self.unsettled.insert(call);
        }
    }

    /// For a message that may be running although its claim no longer counts.
    pub(super) fn claim_of(index: &Index, entry: &Entry, since: Timestamp) -> UnsettledCall {
        let message = MessageRef { batch: index.id.batch, slot: entry.slot };
        let (partition, offset, key) = (index.partition.clone(), entry.offset, entry.key);
        let of = Some(CalledMessage { message, partition, offset, key });
        UnsettledCall { id: UnsettledCalls::id_of_claimed(message), since, of }
    }

    /// Notes that a claim from before a seek has come back.
    #[inline]
    pub(super) fn settle_old_claim(&mut self, message: MessageRef, now: Timestamp) {
        if !self.unsettled.is_empty() {
            self.settle(UnsettledCalls::id_of_claimed(message), false, now);
        }
    }

    pub(super) fn settle_overdue(&mut self, now: Timestamp) {
        while let Some((_, id)) = self.unsettled.next_deadline().filter(|(due, _)| *due <= now) {
            self.settle(id, false, now);
        }
    }

    pub(super) fn settle(&mut self, id: Token, done: bool, now: Timestamp) {
        let Some(call) = self.unsettled.remove(id) else { return };
        let Some(of) = &call.of else { return self.chains.touch_all() };
        if let Some((partition, key)) = self.unsettled.key_of(&call)
            && let Some(&source) = self.source_of.get(&partition)
        {
            self.chains.touch_key((source, key));
        }
        if let Some(at) = self.messages.find(of.message).filter(|_| done) {
            self.succeed_late(at, now);
        }
    }

    #[inline]
    pub(super) fn allowed(&self, head: At) -> Allowed {
        if self.unsettled.is_empty() {
            return Allowed::WithFollowers;
        }
        let (index, entry) = (&self.messages.batch(head.batch).index, self.messages.entry(head));
        self.settings.order.chain_key(entry.key).map_or(Allowed::WithFollowers, |key| {
            self.unsettled.allowed(&(index.partition.clone(), key), entry.offset)
        })
    }

    /// A call has succeeded after it was counted as failed.
    fn succeed_late(&mut self, at: At, now: Timestamp) {
        match self.messages.state(at) {
            // Its retry may be running, so it finishes when that comes back.
            State::Out | State::Following => {
                self.messages.batch_mut(at.batch).succeeded_late.push(at.slot);
                let published = self.chain_of(at).and_then(|id| self.chains.get(id).published);
                if let Some((lane, turn)) = published {
                    self.decisions.recall(Recall { lane: Lane::Work(lane), turn: Some(turn) });
                }
            }
            // Kafka may have its dead letter already.
            State::Dying | State::Doubted => {}
            _ => self.finish(at, false, now),
        }
    }
}
