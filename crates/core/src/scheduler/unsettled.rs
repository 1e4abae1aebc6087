//! Calls whose end is unknown, and the messages that must wait for them.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;

use crate::{MessageRef, Offset, Order, Partition, Timestamp, Token, UnsettledCall};

/// A worker that has lost its claims learns of it within a second, and its processes then have
/// another to end.
const CANCELLING: Duration = Duration::from_secs(2);

/// How long a call whose end is unknown keeps its key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settling {
    pub settle: Duration,
    /// The handler is a server, which goes on when the worker hangs up or dies.
    pub outlives_worker: bool,
}

impl Settling {
    /// When the call is taken to have ended, if nobody says so before.
    pub fn deadline(self, call: &UnsettledCall) -> Timestamp {
        match call.of {
            None if !self.outlives_worker => call.since + self.settle.min(CANCELLING),
            _ => call.since + self.settle,
        }
    }
}

/// What the unsettled calls allow the first unfinished message of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Allowed {
    WithFollowers,
    /// The calls are its own. Its retry need not wait for them, but the next message must.
    WithoutFollowers,
    /// It waits for a call of the message at this offset, or for calls of unknown messages.
    Nothing(Option<Offset>),
}

/// The messages that run one after another: a partition and [`Order::chain_key`].
pub(super) type ChainKey = (Partition, u64);

#[derive(Debug)]
pub(super) struct UnsettledCalls {
    settling: Settling,
    order: Order,
    calls: HashMap<Token, UnsettledCall>,
    by_key: HashMap<ChainKey, Vec<(Token, Offset)>>,
    /// How many of the calls have no message, and so keep every key.
    of_every_key: usize,
    deadlines: BTreeSet<(Timestamp, u64)>,
    /// What has changed since it was last stored; `None` is a call that has settled.
    changes: HashMap<Token, Option<UnsettledCall>>,
}

impl UnsettledCalls {
    pub fn new(settling: Settling, order: Order, stored: Vec<UnsettledCall>) -> Self {
        let (calls, by_key, deadlines, changes) = Default::default();
        let mut all = Self { settling, order, calls, by_key, of_every_key: 0, deadlines, changes };
        stored.into_iter().for_each(|call| all.insert(call));
        all.changes.clear();
        all
    }

    /// The id for a call that is known only from its claim.
    pub fn id_of_claimed(message: MessageRef) -> Token {
        Token(message.batch.0 ^ u64::from(message.slot).rotate_right(16))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Replaces any call of the same id.
    pub fn insert(&mut self, call: UnsettledCall) {
        self.remove(call.id);
        match (&call.of, self.key_of(&call)) {
            (None, _) => self.of_every_key += 1,
            (Some(of), Some(key)) => self.by_key.entry(key).or_default().push((call.id, of.offset)),
            (Some(_), None) => {}
        }
        self.deadlines.insert((self.settling.deadline(&call), call.id.0));
        self.changes.insert(call.id, Some(call.clone()));
        self.calls.insert(call.id, call);
    }

    pub fn remove(&mut self, id: Token) -> Option<UnsettledCall> {
        let call = self.calls.remove(&id)?;
        self.of_every_key -= usize::from(call.of.is_none());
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

    pub fn key_of(&self, call: &UnsettledCall) -> Option<ChainKey> {
        let of = call.of.as_ref()?;
        Some((of.partition.clone(), self.order.chain_key(of.key)?))
    }

    /// The call that is next taken to have ended, and when.
    pub fn next_deadline(&self) -> Option<(Timestamp, Token)> {
        self.deadlines.first().map(|&(deadline, id)| (deadline, Token(id)))
    }

    pub fn allowed(&self, key: &ChainKey, offset: Offset) -> Allowed {
        let calls = self.by_key.get(key).map_or(&[][..], Vec::as_slice);
        match calls.iter().find(|(_, other)| *other != offset) {
            Some((_, other)) => Allowed::Nothing(Some(*other)),
            None if self.of_every_key > 0 => Allowed::Nothing(None),
            None if calls.is_empty() => Allowed::WithFollowers,
            None => Allowed::WithoutFollowers,
        }
    }

    /// Those that stand for a loss of Redis's state.
    pub fn of_every_key(&self) -> impl Iterator<Item = &UnsettledCall> {
        self.calls.values().take_while(|_| self.of_every_key > 0).filter(|call| call.of.is_none())
    }

    pub fn take_changes(&mut self) -> Vec<(Token, Option<UnsettledCall>)> {
        self.changes.drain().collect()
    }
}
