//! What keeps a message from running for a while: a due time, or an operator's pause.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::message_state::MessageState;
use super::message_table::{MessageHandle, MessageTable};
use crate::{Offset, Partition, Pauses, Timestamp};

#[derive(Debug, Default)]
pub(super) struct Holds {
    pauses: Pauses,
    /// A timer is not removed when an operator retries its message, so each is checked as it fires.
    timers: BinaryHeap<Reverse<(Timestamp, MessageHandle)>>,
}

impl Holds {
    /// Starts without timers.
    pub fn new(pauses: Pauses) -> Self {
        Self { pauses, timers: BinaryHeap::new() }
    }

    pub fn pauses(&self) -> &Pauses {
        &self.pauses
    }

    /// Whether a pause or a drain stops any part of the partition.
    pub fn limits(&self, partition: &Partition) -> bool {
        self.pauses.limit(partition) != Offset::MAX
    }

    #[inline]
    pub fn is_paused(&self, table: &MessageTable, message: MessageHandle) -> bool {
        let limit = || self.pauses.limit(&table.batch(message.batch).index.partition);
        !self.pauses.is_empty()
            && (table.entry(message).offset >= limit()
                || table.tenants.is_paused(table.tenant(message)))
    }

    pub fn wake_at(&mut self, due: Timestamp, message: MessageHandle) {
        self.timers.push(Reverse((due, message)));
    }

    /// A message that has waited for its time long enough, if there is one. The caller must give
    /// it another state.
    pub fn pop_due(&mut self, table: &MessageTable, now: Timestamp) -> Option<MessageHandle> {
        while self.next_deadline().is_some_and(|due| due <= now) {
            let Reverse((_, message)) = self.timers.pop()?;
            if table.state_if_present(message) == Some(MessageState::AwaitingTime)
                && table.disposition_and_due(message).1 <= now
            {
                return Some(message);
            }
        }
        None
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.timers.peek().map(|Reverse((due, _))| *due)
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{entry, partition, table_of};
    use super::*;
    use crate::RetryState;

    #[test]
    fn a_timer_fires_only_for_a_message_that_still_waits_for_it() {
        let (mut table, messages) = table_of(&[0, 1, 2].map(entry));
        let mut holds = Holds::default();
        for &message in &messages {
            table.set_state(message, MessageState::AwaitingTime);
            holds.wake_at(Timestamp(10), message);
        }
        table.set_state(messages[0], MessageState::Ready);
        table.set_retry_state(messages[1], RetryState { due: Timestamp(99), ..Default::default() });
        let fired = [9, 10, 10].map(|now| holds.pop_due(&table, Timestamp(now)));
        assert_eq!(fired, [None, Some(messages[2]), None]);
    }

    #[test]
    fn a_drain_pauses_what_lies_from_its_boundary_on() {
        let (table, messages) = table_of(&[4, 5].map(entry));
        let holds =
            Holds::new(Pauses { boundary: Some([(partition(), 5)].into()), ..Pauses::default() });
        assert_eq!([0, 1].map(|n| holds.is_paused(&table, messages[n])), [false, true]);
    }
}
