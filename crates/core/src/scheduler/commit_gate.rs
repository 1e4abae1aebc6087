//! At-most-once: a message may run only after Kafka has recorded that it may.
//!
//! The gate chooses the next messages and asks the committer to *release* them. The committer names
//! them in the checkpoint, commits past them, and confirms the request. After a loss of Redis, each
//! released message that is not known to be finished becomes a dead letter. So the gate releases
//! little at a time, and nothing that waits for a time or far back in its key's order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::key_order::KeyOrder;
use super::message_state::MessageState::{AwaitingCommit, Published, Ready};
use super::message_table::{MessageHandle, MessageTable};
use super::partitions::PartitionHandle;
use super::tenants::TenantHandle;
use crate::{LaneFronts, Offset, Offsets, Priority, Timestamp, Token};

/// The fewest messages that are released together, if there are that many.
const SMALLEST_STEP: u64 = 32;

/// How much work is released together. The next step follows when half of it is left.
pub(super) const STEP_TIME: Duration = Duration::from_millis(500);

/// Messages by their offsets. An operator may since have given one up.
type Messages = BTreeMap<Offset, MessageHandle>;

#[derive(Debug, Default)]
struct PartitionGate {
    /// A commit of this offset passes every message that was ever requested.
    commit: Offset,
    released: BTreeSet<Offset>,
    request: Option<(Token, Messages)>,
    /// By priority, the messages that wait for nothing but their release.
    waiting: [Waiting; Priority::LIMIT],
}

/// The tenants take turns, message by message.
#[derive(Debug, Default)]
struct Waiting {
    by_tenant: BTreeMap<TenantHandle, Messages>,
    next_tenant: TenantHandle,
}

impl Waiting {
    /// The first message of the next tenant for which `has_turn` holds.
    fn pop(&mut self, has_turn: impl Fn(TenantHandle) -> bool) -> Option<(Offset, MessageHandle)> {
        let in_turn = self.by_tenant.range(self.next_tenant..).chain(&self.by_tenant);
        let tenant = in_turn.map(|(&tenant, _)| tenant).find(|&tenant| has_turn(tenant))?;
        self.next_tenant = tenant + 1;
        let messages = self.by_tenant.get_mut(&tenant)?;
        let first = messages.pop_first();
        if messages.is_empty() {
            self.by_tenant.remove(&tenant);
        }
        first
    }
}

/// What the committer must know of a partition's gate.
#[derive(Debug, Default)]
pub(super) struct GateState {
    pub commit: Offset,
    pub request: Option<Token>,
    /// The unfinished messages that are released, or are about to be.
    pub in_doubt: Offsets,
}

#[derive(Debug, Default)]
pub(super) struct CommitGate {
    partitions: BTreeMap<PartitionHandle, PartitionGate>,
    /// When the total of handled messages was last noted, and what it was then.
    noted: (Timestamp, u64),
    handled_last_step: u64,
    /// A worker has found nothing to claim. That may have been before the last messages were
    /// published, so it counts only for the lanes that Redis then shows to be empty.
    heard_idle_worker: bool,
    is_lane_empty: [bool; Priority::LIMIT],
}

impl CommitGate {
    /// Says whether a message that could otherwise run must wait for its release.
    pub fn keeps_back(&mut self, table: &MessageTable, message: MessageHandle) -> bool {
        let (offset, tracked) = (table.entry(message).offset, table.get(message));
        let is_released = self.gate_of(table, message).released.contains(&offset);
        if !is_released && tracked.chain.is_none() {
            self.note_runnable(table, message, tracked.priority);
        }
        !is_released
    }

    /// Notes that no earlier message of its key is in this one's way.
    pub fn note_runnable(&mut self, table: &MessageTable, message: MessageHandle, at: Priority) {
        let offset = table.entry(message).offset;
        let waiting = &mut self.gate_of(table, message).waiting[at.index()];
        waiting.by_tenant.entry(table.tenant(message)).or_default().insert(offset, message);
    }

    /// Notes a message that an earlier prioritizer has handed out.
    pub fn note_released(&mut self, table: &MessageTable, message: MessageHandle) {
        let (offset, gate) = (table.entry(message).offset, self.gate_of(table, message));
        gate.commit = gate.commit.max(offset + 1);
        gate.released.insert(offset);
    }

    /// Ends the release of a message that has finished, or that will not run for a while.
    pub fn withdraw(&mut self, table: &MessageTable, message: MessageHandle) {
        self.gate_of(table, message).released.remove(&table.entry(message).offset);
    }

    /// Forgets which messages wait, but not which are released.
    pub fn forget_waiting(&mut self) {
        self.partitions.values_mut().for_each(|gate| gate.waiting = Default::default());
    }

    pub fn note_idle_worker(&mut self) {
        self.heard_idle_worker = true;
    }

    /// Call this with each step that publishes messages, which an idle worker will now claim.
    pub fn note_published(&mut self) {
        self.heard_idle_worker = false;
    }

    pub fn observe(&mut self, fronts: &LaneFronts) {
        if std::mem::take(&mut self.heard_idle_worker) {
            self.is_lane_empty = fronts.map(|front| front.is_none());
        }
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.is_lane_empty.contains(&true).then_some(Timestamp(0))
    }

    /// Takes in the committer's confirmation of a request, and returns the messages that may run.
    pub fn confirm(
        &mut self,
        table: &MessageTable,
        partition: PartitionHandle,
        request: Token,
    ) -> Vec<MessageHandle> {
        let gate = self.partitions.entry(partition).or_default();
        let (_, mut messages) = gate.request.take_if(|(id, _)| *id == request).unwrap_or_default();
        messages.retain(|&offset, &mut message| still_waits(table, partition, (offset, message)));
        gate.released.extend(messages.keys());
        messages.into_values().collect()
    }

    pub fn state(&self, partition: PartitionHandle) -> GateState {
        let Some(gate) = self.partitions.get(&partition) else { return GateState::default() };
        let requested = gate.request.iter().flat_map(|(_, messages)| messages.keys());
        GateState {
            commit: gate.commit,
            request: gate.request.as_ref().map(|(id, _)| *id),
            in_doubt: gate.released.iter().chain(requested).map(|&of| of..of + 1).collect(),
        }
    }

    /// Requests more messages for each priority that is running out of them. Returns the partitions
    /// that have a new request, which gets the id `id`.
    pub fn request_releases(
        &mut self,
        (table, keys): (&MessageTable, &mut KeyOrder),
        id: Token,
        handled_total: u64,
        now: Timestamp,
    ) -> BTreeSet<PartitionHandle> {
        let step = self.messages_per_step(handled_total, now).max(SMALLEST_STEP);
        let is_lane_empty = std::mem::take(&mut self.is_lane_empty);
        let mut requests = BTreeMap::<_, Messages>::new();
        for priority in (0..Priority::LIMIT as u8).map(Priority) {
            let lane = priority.index();
            let released = table.count(priority, &[Ready, Published]);
            if !is_lane_empty[lane] && released >= step / 2 + table.tenants.held_back[lane] {
                continue;
            }
            let has_waiting = |gate: &&PartitionGate| !gate.waiting[lane].by_tenant.is_empty();
            // A tenant whose released messages are held back would only add to what is in doubt.
            let has_turn =
                |tenant| table.tenants.get(tenant).is_none_or(|of| of.levels[lane].ready == 0);
            let sharing = self.partitions.values().filter(has_waiting).count().max(1);
            let share = step.div_ceil(sharing as u64) as usize;
            for (&partition, gate) in &mut self.partitions {
                let mut chosen = Vec::new();
                while gate.request.is_none()
                    && chosen.len() < share
                    && let Some((offset, message)) = gate.waiting[lane].pop(has_turn)
                {
                    match still_waits(table, partition, (offset, message))
                        .then(|| table.get(message))
                    {
                        Some(tracked) if let Some(chain) = tracked.chain => {
                            chosen.extend(keys.next_to_release(table, chain, now));
                        }
                        Some(_) => chosen.push(message),
                        None => {}
                    }
                }
                for message in chosen {
                    let offset = table.entry(message).offset;
                    gate.commit = gate.commit.max(offset + 1);
                    requests.entry(partition).or_default().insert(offset, message);
                }
            }
        }
        let changed = requests.keys().copied().collect();
        for (partition, messages) in requests {
            self.partitions.entry(partition).or_default().request = Some((id, messages));
        }
        changed
    }

    fn gate_of(&mut self, table: &MessageTable, message: MessageHandle) -> &mut PartitionGate {
        self.partitions.entry(table.batch(message.batch).partition).or_default()
    }

    fn messages_per_step(&mut self, handled_total: u64, now: Timestamp) -> u64 {
        let elapsed = now.since(self.noted.0);
        if elapsed >= STEP_TIME || now < self.noted.0 {
            let steps = elapsed.div_duration_f64(STEP_TIME).max(1.0);
            self.handled_last_step = ((handled_total - self.noted.1) as f64 / steps) as u64;
            self.noted = (now, handled_total);
        }
        self.handled_last_step.max(handled_total - self.noted.1)
    }
}

/// The handle of a message that was given up may have gone to another message since.
fn still_waits(
    table: &MessageTable,
    partition: PartitionHandle,
    (offset, message): (Offset, MessageHandle),
) -> bool {
    table.unfinished_at(partition, offset, message) && table.state(message) == AwaitingCommit
}
