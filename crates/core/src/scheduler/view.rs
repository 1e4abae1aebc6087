//! Answers an operator's questions about messages that are staged or set aside. It changes nothing.
//!
//! A chain is the staged messages of one key, which must run in order. A message is parked if
//! it waits for a time, a resume or an operator, or behind such a message.

use super::holds::Holds;
use super::key_order::KeyOrder;
use super::message_state::MessageState;
use super::message_table::{MessageHandle, MessageTable};
use super::partitions::PartitionHandle;
use super::unsettled::{Allowed, UnsettledCalls};
use crate::{
    Action, Disposition, Invalid, MessageDetails, Offset, Partition, Refusal, RetryState,
    SchedulerSettings, Selector, StagedPayload, Timestamp, WaitingFor,
};

/// The scheduler's messages, for reading.
#[derive(Clone, Copy, Debug)]
pub struct MessageView<'a> {
    pub(super) table: &'a MessageTable,
    pub(super) keys: &'a KeyOrder,
    pub(super) holds: &'a Holds,
    pub(super) unsettled: &'a UnsettledCalls,
    pub(super) settings: &'a SchedulerSettings,
    /// The time that the scheduler has been advanced to.
    pub(super) now: Timestamp,
}

/// Where an unfinished message is kept.
#[derive(Clone, Copy, Debug)]
pub(super) enum Found {
    Staged(MessageHandle),
    SetAside(PartitionHandle, Offset),
}

impl<'a> MessageView<'a> {
    /// `None` if the message has not been read, or is finished.
    pub fn details(&self, partition: &Partition, offset: Offset) -> Option<MessageDetails> {
        self.find(partition, offset).map(|(_, details)| details)
    }

    /// Why a command would not be carried out, if it would not.
    pub fn refusal(&self, selector: &Selector, action: Action) -> Option<Refusal> {
        self.select(selector, action).err()
    }

    /// The messages that wait for a time or an operator and are not paused, the staged ones first.
    pub fn delayed_or_held(self) -> impl Iterator<Item = (Partition, MessageDetails)> + use<'a> {
        let is_wanted = move |&message: &MessageHandle| {
            matches!(self.table.state(message), MessageState::AwaitingTime | MessageState::Held)
                && !self.holds.is_paused(self.table, message)
        };
        let set_aside = self.table.partitions.indexed().flat_map(move |partition| {
            let state = &self.table.partitions[partition];
            let entries = state.index.range(0..Offset::MAX);
            let waiting = entries.filter(move |(entry, _)| {
                (entry.due > self.now || state.index.held().contains(&entry.offset))
                    && !self.is_paused_in_index(partition, entry.offset)
            });
            let details = waiting
                .filter_map(move |(entry, _)| self.details_in_index(partition, entry.offset));
            details.map(|details| (state.position.partition.clone(), details))
        });
        self.table
            .messages()
            .filter(is_wanted)
            .map(move |of| self.with_partition(of))
            .chain(set_aside)
    }

    /// How many staged messages are parked, and a page of them. Those that need an operator come first,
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

    /// How many messages are set aside, and how many of those are parked.
    pub(super) fn set_aside(&self) -> (u64, u64) {
        let counts = self.table.partitions.indexed().map(|partition| {
            let state = &self.table.partitions[partition];
            let (all, parked) = state.index.counts();
            (
                all,
                if self.holds.pauses().limit(&state.position.partition) == 0 {
                    all
                } else {
                    parked
                },
            )
        });
        counts.fold((0, 0), |sum, counts| (sum.0 + counts.0, sum.1 + counts.1))
    }

    /// The message that a command is to act on.
    pub(super) fn select(
        &self,
        selector: &Selector,
        action: Action,
    ) -> Result<(Found, WaitingFor), Refusal> {
        let Selector::Message { partition, offset } = selector;
        let (found, details) = self.find(partition, *offset).ok_or(Refusal::NotStaged)?;
        let invalid = match found {
            Found::Staged(of) => self.table.batch(of.batch).index.invalid.get(&of.ordinal),
            Found::SetAside(..) => None,
        };
        let message = (found, details.waiting_for);
        match (action, details.waiting_for, invalid) {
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
            priority: self.settings.rules.name(tracked.priority).to_owned(),
            staged_at: index.staged_at,
            waiting_for: self.waiting_for(message),
            history: self.table.retry_state(message).cloned().unwrap_or_default(),
            staged: Some(StagedPayload {
                message: self.table.reference(message),
                payload: (index.id, tracked.start, tracked.bytes),
                trace: index.traces.get(&message.ordinal).copied(),
            }),
        }
    }

    pub(super) fn details_in_index(
        &self,
        partition: PartitionHandle,
        offset: Offset,
    ) -> Option<MessageDetails> {
        let state = &self.table.partitions[partition];
        let (entry, history) = (state.index.entry(offset)?, state.index.history(offset));
        let waiting_for = match history.map(|history: &RetryState| history.disposition) {
            Some(Disposition::DeadLetter(reason)) => WaitingFor::DeadLetter(reason),
            Some(Disposition::Hold(reason)) => WaitingFor::Operator(reason),
            _ if self.is_paused_in_index(partition, offset) => WaitingFor::Resume,
            _ if entry.due > self.now => WaitingFor::Time(entry.due),
            _ => self.earlier_of_key(partition, entry.key, offset).unwrap_or(WaitingFor::Worker),
        };
        Some(MessageDetails {
            offset,
            priority: self.settings.rules.name(entry.priority).to_owned(),
            staged_at: state.index.since(offset),
            waiting_for,
            history: history.cloned().unwrap_or_default(),
            staged: None,
        })
    }

    pub(super) fn is_paused_in_index(&self, partition: PartitionHandle, offset: Offset) -> bool {
        let (state, pauses) = (&self.table.partitions[partition], self.holds.pauses());
        let is_of_paused =
            || state.index.tenant(offset).is_some_and(|of| self.table.tenants.is_paused(of));
        offset >= pauses.limit(&state.position.partition)
            || (!pauses.tenants.is_empty() && is_of_paused())
    }

    fn find(&self, partition: &Partition, offset: Offset) -> Option<(Found, MessageDetails)> {
        let handle = self.table.partitions.find(partition)?;
        let set_aside = self.details_in_index(handle, offset);
        set_aside.map(|details| (Found::SetAside(handle, offset), details)).or_else(|| {
            let message = self.table.find_offset(partition, offset)?;
            Some((Found::Staged(message), self.details_of(message)))
        })
    }

    /// The first unfinished message of a key, staged or set aside, if that lies before `offset`.
    fn earlier_of_key(
        &self,
        partition: PartitionHandle,
        key: u64,
        offset: Offset,
    ) -> Option<WaitingFor> {
        let (table, key) = (self.table, self.settings.order.chain_key(key)?);
        let staged = self.keys.first_of_key((partition, key));
        let staged =
            staged.map(|first| (table.entry(first).offset, table.state(first).is_parked()));
        let index = &table.partitions[partition].index;
        let set_aside = index.first_of_key(key).map(|(first, _)| (first, index.is_key_parked(key)));
        let (first, parked) = staged.into_iter().chain(set_aside).min()?;
        (first < offset).then_some(WaitingFor::EarlierMessage { offset: first, parked })
    }

    fn with_partition(&self, message: MessageHandle) -> (Partition, MessageDetails) {
        (self.table.batch(message.batch).index.partition.clone(), self.details_of(message))
    }

    fn waiting_for(&self, message: MessageHandle) -> WaitingFor {
        let (table, tracked) = (self.table, self.table.get(message));
        let (partition, entry) = (table.batch(message.batch).partition, table.entry(message));
        let earlier = self.earlier_of_key(partition, entry.key, entry.offset);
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
            (.., Some(earlier)) => earlier,
        }
    }
}
