//! Decides whether the ingestor stages a record that it has read, sets it aside, or waits with it.
//!
//! Waiting is the cheapest, since a record that is set aside is read from Kafka twice. So the
//! ingestor reads past a full budget only if what follows may be more urgent, be of another tenant,
//! or supersede what is staged. If the staged messages cannot keep the workers busy, the prioritizer
//! makes room by setting some of them aside.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Budget, Hints, Levels, Order, Partition, PartitionHints, Priority, Timestamp};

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
pub struct Intake<'a> {
    /// The accounts in which a record may be staged.
    room: Levels,
    /// Records of these priorities are not staged, since they would overtake some that are set aside.
    behind_backlog: Levels,
    /// Nor are those of these priorities, if they are ordered.
    behind_their_keys: Levels,
    /// Nor are records that are due after this.
    latest_due: Timestamp,
    order: Order,
    /// No record is staged that the prioritizer may have to set aside at once.
    is_cautious: bool,
    may_set_aside: bool,
    reads_past_full: bool,
    /// See [`crate::Hints::tenants`].
    tenants: Option<&'a BTreeMap<String, Levels>>,
}

impl<'a> Intake<'a> {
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
        let is_cautious = is_catching_up || budget.is_index_full();
        Self {
            is_cautious,
            room: Levels::matching(|of| has_room(budget, partition, of)),
            behind_backlog: runnable,
            // The hints do not name the keys that are set aside. A record that has just arrived is
            // staged, to run without delay, and the prioritizer drops its payload if it must wait.
            // For a backlog that would pass every payload through Redis for nothing.
            behind_their_keys: match is_cautious {
                true => ordered,
                false => Levels::default(),
            },
            latest_due: if budget.may_park() { Timestamp(u64::MAX) } else { now + DUE_SOON },
            order,
            may_set_aside: budget.may_set_aside(),
            reads_past_full: budget.has_mixed_priorities(),
            tenants: None,
        }
    }

    /// The same for a queue in which later messages may supersede earlier ones.
    pub fn coalescing(self, coalesces: bool) -> Self {
        Self { reads_past_full: self.reads_past_full || coalesces, ..self }
    }

    /// The same for a queue with tenants.
    pub fn with_tenants(self, hints: &'a Hints) -> Self {
        // Where the hints name no tenants, new records are staged as they are behind keys.
        let is_left_open = hints.tenants.is_none() && !self.is_cautious;
        let behind_backlog = if is_left_open { Levels::default() } else { self.behind_backlog };
        Self { reads_past_full: true, behind_backlog, tenants: hints.tenants.as_ref(), ..self }
    }

    /// `account` is [`Budget::account`] of the record. `tenant` is `None` if it is not known.
    #[inline]
    pub fn place(
        &self,
        account: Priority,
        key: u64,
        due: Timestamp,
        tenant: Option<&str>,
    ) -> Placement {
        // A tenant that the hints do not name has nothing set aside to wait for.
        let (may_have_entries, is_at_limit) =
            match self.tenants.zip(tenant).map(|(all, name)| all.get(name)) {
                Some(Some(at_limit)) => (true, at_limit.contains(account)),
                Some(None) => (false, false),
                None => (true, false),
            };
        let has_room = self.room.contains(account)
            && !is_at_limit
            && !(may_have_entries && self.behind_backlog.contains(account));
        let is_behind_key = may_have_entries
            && self.behind_their_keys.contains(account)
            && self.order.chain_key(key).is_some();
        let would_wait = due > self.latest_due || is_behind_key;
        if has_room && !would_wait {
            Placement::Stage
        } else if self.may_set_aside && (has_room || self.reads_past_full) {
            Placement::SetAside
        } else {
            Placement::Wait
        }
    }
}
