//! The reading half of the ingestor's loop: positioning the Kafka readers, and taking from them the
//! records that Redis has room for.
//!
//! Room is counted by account: each priority level has its own part of `max_staged`. An account can
//! have its own reader, so that urgent records are found beyond a backlog of others.

use std::time::Duration;

use offramp_core::Priority;
use tokio::time::Instant;

use super::IngestorService;
use crate::ingest::{ReadContext, ReadError};
use crate::readers::ReaderPlan;

/// How long a partition without room may hold up the other partitions of its reader. Stopping it
/// discards what was prefetched, so that is not done for a brief shortage.
pub(super) const STALL_LIMIT: Duration = Duration::from_millis(50);
/// How many records are looked at between two calls, however few of them are staged.
const CALL_RECORDS: usize = 32_768;
/// The most passes of a reader for one call. Each pass may begin new batches, and a script accepts
/// only so many.
const CALL_PASSES: usize = 256;

impl IngestorService<'_> {
    pub(super) fn place_readers(&mut self) -> anyhow::Result<()> {
        let Some((budget, _)) = &self.budget else { return Ok(()) };
        let mut plans = Vec::new();
        self.touched.extend(self.waiting.drain());
        for partition in self.touched.drain() {
            let Some(ingest) = self.ingests.get(&partition) else { continue };
            // With weights every priority gets a share of the work, so one that has no room must
            // not keep the lower ones from being read.
            let leads =
                |account| self.queue.weights.is_none() || budget.has_room(&partition, account);
            let wanted = ingest.cursors.readers(&partition.topic, leads);
            let plan: ReaderPlan = std::array::from_fn(|number| {
                let offset = wanted[number]
                    .filter(|offset| *offset < ingest.limit && ingest.expired.is_none())?;
                let account = Priority(number as u8);
                Some(match self.readers.is_suspended(&partition, account) {
                    true => (offset, budget.has_ample_room(&partition, account)),
                    false => (offset, budget.has_room(&partition, account)),
                })
            });
            plans.push((partition, plan));
        }
        self.waiting = self.readers.apply_plans(&plans)?;
        Ok(())
    }

    /// Fills the batches for one call to Redis. Returns true if it stopped only because the call is
    /// full.
    pub(super) fn read(&mut self) -> anyhow::Result<bool> {
        let Some((budget, _)) = &mut self.budget else { return Ok(false) };
        let batch_bytes = budget.batch_bytes().min(self.call_bytes).max(1);
        let (queue, tracer, now) = (&**self.queue, &self.tracer, self.store.now());
        let mut context =
            ReadContext { queue, tracer, writer: &mut self.writer, budget, batch_bytes, now };
        let (mut bytes, mut more) = (0, false);
        self.restoring.retain(|partition| {
            let Some(ingest) = self.ingests.get_mut(partition) else { return false };
            if bytes < self.call_bytes {
                bytes += ingest.stage_copies(self.call_bytes - bytes, &context);
                self.touched.insert(partition.clone());
            }
            ingest.expired.is_some()
        });
        for (number, consumer) in self.readers.by_priority.iter_mut().enumerate() {
            let Some(consumer) = consumer else { continue };
            let (account, stalled) = (Priority(number as u8), consumer.stalled.take());
            let (mut records, mut passes) = (0, 0);
            while let Some(partition) = consumer.reader.next_partition() {
                let (Some(ingest), Some(position)) =
                    (self.ingests.get_mut(&partition), consumer.positions.get_mut(&partition))
                else {
                    consumer.reader.read(|_| true);
                    continue;
                };
                if !context.budget.has_room(&partition, account) {
                    let since = stalled.filter(|_| passes == 0).unwrap_or_else(Instant::now);
                    let holds_up_others = || {
                        consumer
                            .positions
                            .keys()
                            .any(|other| context.budget.has_room(other, account))
                    };
                    if since.elapsed() < STALL_LIMIT || !holds_up_others() {
                        consumer.stalled = Some(since);
                        break;
                    }
                    consumer.stop(std::slice::from_ref(&partition))?;
                    consumer.suspended.insert(partition.clone());
                    self.touched.insert(partition);
                    continue;
                }
                // Every reader gets at least one pass, so that a long search for urgent records
                // cannot starve the other readers.
                if passes > 0
                    && (bytes >= self.call_bytes
                        || records >= CALL_RECORDS
                        || passes >= CALL_PASSES)
                {
                    more = true;
                    break;
                }
                let passed = ingest.pass(&mut consumer.reader, position, &mut context);
                (bytes, records, passes) =
                    (bytes + passed.bytes, records + passed.records, passes + 1);
                match passed.error {
                    Some(ReadError::Failed(why)) => self.problems.fail(&partition, why),
                    Some(stop) => {
                        consumer.stop(std::slice::from_ref(&partition))?;
                        if ingest.moved {
                            self.touched.insert(partition.clone());
                        }
                        match stop {
                            ReadError::NewLeader(epoch) => {
                                self.problems.new_leaders.insert(partition, epoch);
                            }
                            _ => self.problems.out_of_range.push(partition),
                        }
                        continue;
                    }

                    None => self.problems.clear(&partition),
                }
                self.touched.insert(partition);
            }
        }
        Ok(more)
    }

    /// Works out which partitions have more records coming, for which the prioritizer holds back
    /// lower priorities. It trusts that for only one lease, so it is told again with each `check`.
    pub(super) fn update_more_coming(&mut self, check: bool) {
        let (Some((budget, _)), false) = (&self.budget, self.queue.rules.topics.is_empty()) else {
            return;
        };
        let rules = &self.queue.rules;
        let has_mixed_accounts =
            self.cursor_rules.single_cursor && (rules.header.is_some() || rules.field.is_some());
        for ingest in self.ingests.values_mut() {
            let partition = &ingest.partition;
            let account = self.queue.rules.of_topic(&partition.topic);
            let next = ingest.cursors.next_by_account(&partition.topic)[account.index()];
            let is_unread = |next| {
                ingest.end != Some(next)
                    && next < ingest.limit
                    && self.readers.known_end(partition).is_none_or(|end| next < end)
            };
            let can_read = budget.has_room(partition, account)
                && !self.readers.is_suspended(partition, account);
            if std::mem::replace(&mut ingest.could_read, can_read) != can_read && can_read {
                ingest.last_read = std::time::Instant::now();
            }
            // Lower priorities wait no longer than a lease for a reader that gets nothing. They
            // also don't wait for a topic that has no room if their own messages may be what fills
            // it, since that would deadlock.
            let more_coming = next.is_some_and(is_unread)
                && (can_read || !has_mixed_accounts)
                && !self.problems.has(partition)
                && ingest.last_read.elapsed() < self.queue.lease;
            if std::mem::replace(&mut ingest.more_coming, more_coming) != more_coming
                || (more_coming && check)
            {
                ingest.moved = true;
                self.touched.insert(partition.clone());
            }
        }
    }
}
