//! Answers an operator's questions about staged messages. It changes nothing.
//!
//! A chain is the unfinished messages of one key, which must run in order. A message is parked if
//! it waits for a time, a resume or an operator, or behind such a message.

use super::holds::Holds;
use super::key_order::KeyOrder;
use super::message_state::MessageState;
use super::message_table::{MessageHandle, MessageTable};
use super::unsettled::{Allowed, UnsettledCalls};
use crate::{
    Action, Disposition, Invalid, MessageDetails, Offset, Partition, PriorityRules, Refusal,
    Selector, WaitingFor,
};

/// The scheduler's messages, for reading.
#[derive(Clone, Copy, Debug)]
pub struct MessageView<'a> {
    pub(super) table: &'a MessageTable,
    pub(super) keys: &'a KeyOrder,
    pub(super) holds: &'a Holds,
    pub(super) unsettled: &'a UnsettledCalls,
    pub(super) rules: &'a PriorityRules,
}

impl<'a> MessageView<'a> {
    /// `None` if the message is not staged, or is finished.
    pub fn details(&self, partition: &Partition, offset: Offset) -> Option<MessageDetails> {
        self.table.find_offset(partition, offset).map(|message| self.details_of(message))
    }

    /// Why a command would not be carried out, if it would not.
    pub fn refusal(&self, selector: &Selector, action: Action) -> Option<Refusal> {
        self.select(selector, action).err()
    }

    /// The messages that wait for a time or an operator and are not paused, partition by partition.
    pub fn delayed_or_held(self) -> impl Iterator<Item = (Partition, MessageDetails)> + use<'a> {
        let is_wanted = move |&message: &MessageHandle| {
            matches!(self.table.state(message), MessageState::AwaitingTime | MessageState::Held)
                && !self.holds.is_paused(self.table, message)
        };
        self.table.messages().filter(is_wanted).map(move |message| self.with_partition(message))
    }

    /// How many messages are parked, and a page of them. Those that need an operator come first,
    /// then those that have failed, and last those that only wait.
    pub fn parked_page(
        &self,
        skip: usize,
        limit: usize,
    ) -> (usize, Vec<(Partition, MessageDetails)>) {
        let table = self.table;
        let ranked = |message| {
            let rank = match table.state(message) {
                MessageState::Held => 0,
                MessageState::DeadLettering => 1,
                MessageState::BehindParked => 4,
                state if !state.is_parked() => return None,
                _ if table.retry_state(message).is_some() => 2,
                _ => 3,
            };
            let partition = &table.batch(message.batch).index.partition;
            Some((rank, partition, table.entry(message).offset, message))
        };
        let mut all = Vec::from_iter(table.messages().filter_map(ranked));
        all.sort_unstable();
        let page = all.iter().skip(skip).take(limit);
        (all.len(), page.map(|&(.., message)| self.with_partition(message)).collect())
    }

    /// The message that a command is to act on.
    pub(super) fn select(
        &self,
        selector: &Selector,
        action: Action,
    ) -> Result<MessageHandle, Refusal> {
        let Selector::Message { partition, offset } = selector;
        let message = self.table.find_offset(partition, *offset).ok_or(Refusal::NotStaged)?;
        let invalid = self.table.batch(message.batch).index.invalid.get(&message.ordinal);
        match (action, self.waiting_for(message), invalid) {
            (Action::DeadLetter, ..) => Ok(message),
            (Action::Retry, WaitingFor::EarlierMessage { .. }, _) => Err(Refusal::BehindItsKey),
            (Action::Retry, WaitingFor::DeadLetter(_), _) => Err(Refusal::GivenUp),
            (Action::Retry, _, Some(Invalid::TooLarge { .. })) => Err(Refusal::TooLarge),
            (Action::Retry, WaitingFor::Resume, _) => Err(Refusal::Paused),
            (Action::Retry, ..) => Ok(message),
        }
    }

    pub(super) fn details_of(&self, message: MessageHandle) -> MessageDetails {
        let (index, tracked) = (&self.table.batch(message.batch).index, self.table.get(message));
        MessageDetails {
            offset: self.table.entry(message).offset,
            priority: self.rules.name(tracked.priority).to_owned(),
            staged_at: index.staged_at,
            waiting_for: self.waiting_for(message),
            history: self.table.retry_state(message).cloned().unwrap_or_default(),
            message: self.table.reference(message),
            payload: (index.id, tracked.start, tracked.bytes),
            trace: index.traces.get(&message.ordinal).copied(),
        }
    }

    fn with_partition(&self, message: MessageHandle) -> (Partition, MessageDetails) {
        (self.table.batch(message.batch).index.partition.clone(), self.details_of(message))
    }

    fn waiting_for(&self, message: MessageHandle) -> WaitingFor {
        let (table, tracked) = (self.table, self.table.get(message));
        let earlier = tracked.chain.map(|id| self.keys.first(id)).filter(|first| *first != message);
        match (table.disposition_and_due(message), tracked.state, earlier) {
            ((Disposition::DeadLetter(reason), _), ..) => WaitingFor::DeadLetter(reason),
            ((Disposition::Hold(reason), _), ..) => WaitingFor::Operator(reason),
            (_, MessageState::Paused, _) => WaitingFor::Resume,
            ((_, due), MessageState::AwaitingTime, _) => WaitingFor::Time(due),
            (_, MessageState::Blocked, None)
                if let Allowed::Nothing(other) = self.unsettled.allowed(table, message) =>
            {
                let offset = other.unwrap_or(table.entry(message).offset);
                WaitingFor::EarlierMessage { offset, parked: false }
            }
            (_, MessageState::Published, _) | (.., None) => WaitingFor::Worker,
            (.., Some(first)) => WaitingFor::EarlierMessage {
                offset: table.entry(first).offset,
                parked: table.state(first).is_parked(),
            },
        }
    }
}
