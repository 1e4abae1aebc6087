//! Calls whose end is unknown, and the messages that must wait for them.
//!
//! A server may go on with a request after the worker has hung up or died. If the key's next
//! message ran meanwhile, the older one could land last and put back an old value.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::message_table::{MessageHandle, MessageTable};
use crate::{
    BatchIndex, CalledMessage, IndexEntry, MessageRef, Offset, Order, Partition, SchedulerSettings,
    Settling, Timestamp, Token, UnsettledCall,
};

/// Which messages of a key may be published, as far as unsettled calls go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Allowed {
    All,
    /// The calls are of the key's first message. Its retry need not wait for them, but the next
    /// message must.
    FirstOnly,
    /// The key waits for a call of the message at this offset, or for calls of unknown messages.
    Nothing(Option<Offset>),
}

impl Allowed {
    pub fn includes_first(self) -> bool {
        !matches!(self, Self::Nothing(_))
    }
}

/// The messages that run one after another: a partition, and [`Order::chain_key`].
type OrderedKey = (Partition, u64);

#[derive(Debug)]
pub(super) struct UnsettledCalls {
    settling: Settling,
    order: Order,
    calls: HashMap<Token, UnsettledCall>,
    by_key: HashMap<OrderedKey, Vec<(Token, Offset)>>,
    /// How many of the calls stand for a loss of Redis's state, and so make every key wait.
    losses: usize,
    deadlines: BTreeSet<(Timestamp, u64)>,
    /// What has changed since it was last stored; `None` is a call that has settled.
    changes: HashMap<Token, Option<UnsettledCall>>,
}

impl UnsettledCalls {
    pub fn new(
        settings: &SchedulerSettings,
        stored: impl IntoIterator<Item = UnsettledCall>,
    ) -> Self {
        let (settling, order) = (settings.settling, settings.order);
        let (calls, by_key, deadlines, changes) = Default::default();
        let mut all = Self { settling, order, calls, by_key, losses: 0, deadlines, changes };
        stored.into_iter().for_each(|call| all.insert(call));
        all.changes.clear();
        all
    }

    /// Keeps the calls, and works out their keys and deadlines again.
    pub fn reconfigure(&mut self, settings: &SchedulerSettings) {
        let (calls, changes) = (std::mem::take(&mut self.calls), std::mem::take(&mut self.changes));
        *self = Self { changes, ..Self::new(settings, calls.into_values()) };
    }

    /// Replaces any call of the same id.
    pub fn insert(&mut self, call: UnsettledCall) {
        self.remove(call.id);
        match (&call.of, self.key_of(&call)) {
            (None, _) => self.losses += 1,
            (Some(of), Some(key)) => self.by_key.entry(key).or_default().push((call.id, of.offset)),
            (Some(_), None) => {}
        }
        self.deadlines.insert((self.settling.deadline(&call), call.id.0));
        self.changes.insert(call.id, Some(call.clone()));
        self.calls.insert(call.id, call);
    }

    /// Adds a call for an ordered message that may be running although its claim no longer counts.
    pub fn insert_claimed(&mut self, index: &BatchIndex, entry: &IndexEntry, since: Timestamp) {
        if self.order.chain_key(entry.key).is_some() {
            let message = MessageRef { batch: index.id.batch, ordinal: entry.ordinal };
            let (partition, offset, key) = (index.partition.clone(), entry.offset, entry.key);
            let of = Some(CalledMessage { message, partition, offset, key });
            self.insert(UnsettledCall { id: Self::id_of_claimed(message), since, of });
        }
    }

    /// The id that [`Self::insert_claimed`] gives the call of a message.
    pub fn id_of_claimed(message: MessageRef) -> Token {
        Token(message.batch.0 ^ u64::from(message.ordinal).rotate_right(16))
    }

    pub fn remove(&mut self, id: Token) -> Option<UnsettledCall> {
        let call = self.calls.remove(&id)?;
        self.losses -= usize::from(call.of.is_none());
        if let Some(key) = self.key_of(&call)
            && let Some(calls) = self.by_key.get_mut(&key)
        {
            calls.retain(|(other, _)| *other != id);
            if calls.is_empty() {
                self.by_key.remove(&key);
            }
        }
        self.deadlines.remove(&(self.settling.deadline(&call), id.0));
        self.changes.insert(id, None);
        Some(call)
    }

    /// The key that a call makes wait, unless it makes none or all of them wait.
    pub fn key_of(&self, call: &UnsettledCall) -> Option<OrderedKey> {
        let of = call.of.as_ref()?;
        Some((of.partition.clone(), self.order.chain_key(of.key)?))
    }

    /// When the next call is taken to have ended, and its id.
    pub fn next_deadline(&self) -> Option<(Timestamp, Token)> {
        self.deadlines.first().map(|&(deadline, id)| (deadline, Token(id)))
    }

    /// `first` is the earliest unfinished message of its key.
    #[inline]
    pub fn allowed(&self, table: &MessageTable, first: MessageHandle) -> Allowed {
        if self.calls.is_empty() {
            return Allowed::All;
        }
        let (partition, entry) = (&table.batch(first.batch).index.partition, table.entry(first));
        let Some(key) = self.order.chain_key(entry.key) else { return Allowed::All };
        let calls = self.by_key.get(&(partition.clone(), key)).map_or(&[][..], Vec::as_slice);
        match calls.iter().find(|(_, offset)| *offset != entry.offset) {
            Some((_, other)) => Allowed::Nothing(Some(*other)),
            None if self.losses > 0 => Allowed::Nothing(None),
            None if calls.is_empty() => Allowed::All,
            None => Allowed::FirstOnly,
        }
    }

    pub fn makes_all_keys_wait(&self) -> bool {
        self.losses > 0
    }

    /// The calls that stand for a loss of Redis's state.
    pub fn losses(&self) -> impl Iterator<Item = &UnsettledCall> {
        self.calls.values().filter(|call| call.of.is_none()).take(self.losses)
    }

    pub fn take_changes(&mut self) -> Vec<(Token, Option<UnsettledCall>)> {
        self.changes.drain().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{NOW, entry, settings, table_of};
    use super::*;

    #[test]
    fn a_call_keeps_back_the_other_messages_of_its_key_until_it_is_removed() {
        let (table, messages) = table_of(&[entry(0), entry(1), IndexEntry { key: 2, ..entry(2) }]);
        let mut calls = UnsettledCalls::new(&settings(), []);
        let allowed =
            |calls: &UnsettledCalls| [0, 1, 2].map(|n| calls.allowed(&table, messages[n]));
        calls.insert_claimed(&table.batch(messages[0].batch).index, table.entry(messages[0]), NOW);
        assert_eq!(allowed(&calls), [Allowed::FirstOnly, Allowed::Nothing(Some(0)), Allowed::All]);

        calls.reconfigure(&SchedulerSettings { order: Order::Partition, ..settings() });
        assert_eq!(allowed(&calls)[2], Allowed::Nothing(Some(0)));
        calls.remove(UnsettledCalls::id_of_claimed(table.reference(messages[0])));
        assert_eq!((allowed(&calls), calls.next_deadline()), ([Allowed::All; 3], None));
    }
}
