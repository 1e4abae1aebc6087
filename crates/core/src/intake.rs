//! Decides whether the ingestor stages a record that it has read, sets it aside, or waits with it.
//!
//! Waiting is the cheapest, since a record that is set aside is read from Kafka twice. So the
//! ingestor reads past a full budget only if what follows may be more urgent. If the staged
//! messages cannot keep the workers busy, the prioritizer makes room by setting some of them aside.

use std::time::Duration;

use crate::{Budget, Levels, Order, Partition, PartitionHints, Priority, Timestamp};

/// A message that is due within this time is not worth setting aside for its delay.
pub(crate) const DUE_SOON: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Stage,
    SetAside,
    /// The partition is not read on until there is room.
    Wait,
}

/// What one partition has room for at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Intake {
    /// The accounts in which a record may be staged.
    room: Levels,
    /// Records of these priorities are not staged if they are ordered.
    behind_their_keys: Levels,
    /// Nor are records that are due after this.
    latest_due: Timestamp,
    order: Order,
    may_set_aside: bool,
    reads_past_full: bool,
}

impl Intake {
    /// `is_catching_up` says that many records follow. `after_stop` asks for more room, so that a
    /// reader does not stop and start for every batch.
    pub fn new(
        budget: &Budget,
        (partition, hints): (&Partition, Option<&PartitionHints>),
        (is_catching_up, after_stop): (bool, bool),
        (order, now): (Order, Timestamp),
    ) -> Self {
        let (runnable, ordered) = hints.map(|of| (of.runnable, of.ordered)).unwrap_or_default();
        let has_room = if after_stop { Budget::has_ample_room } else { Budget::has_room };
        Self {
            room: Levels::matching(|of| has_room(budget, partition, of) && !runnable.contains(of)),
            // The hints do not name the keys that are set aside. A record that has just arrived is
            // staged, to run without delay, and the prioritizer drops its payload if it must wait.
            // For a backlog that would pass every payload through Redis for nothing.
            behind_their_keys: match is_catching_up || budget.is_index_full() {
                true => ordered,
                false => Levels::default(),
            },
            latest_due: if budget.may_park() { Timestamp(u64::MAX) } else { now + DUE_SOON },
            order,
            may_set_aside: budget.may_set_aside(),
            reads_past_full: budget.has_mixed_priorities(),
        }
    }

    /// `account` is [`Budget::account`] of the record. It has no tenant if the queue has none, or
    /// if it is a tombstone that takes the tenant of its key.
    #[inline]
    pub fn place(
        &self,
        account: Priority,
        key: u64,
        due: Timestamp,
        _tenant: Option<&str>,
    ) -> Placement {
        let has_room = self.room.contains(account);
        let would_wait = due > self.latest_due
            || (self.behind_their_keys.contains(account) && self.order.chain_key(key).is_some());
        if has_room && !would_wait {
            Placement::Stage
        } else if self.may_set_aside && (has_room || self.reads_past_full) {
            Placement::SetAside
        } else {
            Placement::Wait
        }
    }
}
