//! Placing the readers, and taking from them what there is room for.

use std::time::Duration;

use offramp_core::Priority;
use tokio::time::Instant;

use super::Ingestor;
use crate::ingest::{ReadContext, ReadError};
use crate::readers::Plan;

/// How long a partition without room may hold up the others of its reader. Stopping it throws
/// away what was fetched ahead, so that is not done for a passing shortage.
pub(super) const STALL_LIMIT: Duration = Duration::from_millis(50);
/// How many records are looked at between two calls, however few of them are staged.
const CALL_RECORDS: usize = 32_768;
/// Each pass may begin batches, and a script takes only so many.
const CALL_PASSES: usize = 256;

impl Ingestor<'_> {
    pub(super) fn place_readers(&mut self) -> anyhow::Result<()> {
        let Some((budget, _)) = &self.budget else { return Ok(()) };
        let mut plans = Vec::new();
        self.touched.extend(self.waiting.drain());
        for partition in self.touched.drain() {
            let Some(ingest) = self.ingests.get(&partition) else { continue };
            // With shares, a full priority must not keep the lower ones from being read.
            let leads =
                |account| self.queue.weights.is_none() || budget.has_room(&partition, account);
            let wanted = ingest.cursors.readers(&partition.topic, leads);
            let plan: Plan = std::array::from_fn(|number| {
                let offset = wanted[number].filter(|offset| *offset < ingest.limit)?;
                let account = Priority(number as u8);
                Some(match self.readers.is_resting(&partition, account) {
                    true => (offset, budget.has_ample_room(&partition, account)),
                    false => (offset, budget.has_room(&partition, account)),
                })
            });
            plans.push((partition, plan));
        }
        self.waiting = self.readers.follow(&plans)?;
        Ok(())
    }

    /// Fills the drafts for one call, and says whether it stopped only because that is full.
    pub(super) fn read(&mut self) -> anyhow::Result<bool> {
        let Some((budget, _)) = &mut self.budget else { return Ok(false) };
        let batch_bytes = budget.batch_bytes().min(self.call_bytes).max(1);
        let (queue, tracer, now) = (&**self.queue, &self.tracer, self.store.now());
        let mut context =
            ReadContext { queue, tracer, writer: &mut self.writer, budget, batch_bytes, now };
        let (mut bytes, mut more) = (0, false);
        for (number, head) in self.readers.heads.iter_mut().enumerate() {
            let Some(head) = head else { continue };
            let (account, stalled) = (Priority(number as u8), head.stalled.take());
            let (mut records, mut passes) = (0, 0);
            while let Some(partition) = head.reader.next_partition() {
                let (Some(ingest), Some(position)) =
                    (self.ingests.get_mut(&partition), head.positions.get_mut(&partition))
                else {
                    head.reader.read(|_| true);
                    continue;
                };
                if !context.budget.has_room(&partition, account) {
                    let since = stalled.filter(|_| passes == 0).unwrap_or_else(Instant::now);
                    let holds_up_others = || {
                        head.positions.keys().any(|other| context.budget.has_room(other, account))
                    };
                    if since.elapsed() < STALL_LIMIT || !holds_up_others() {
                        head.stalled = Some(since);
                        break;
                    }
                    head.stop(std::slice::from_ref(&partition))?;
                    head.resting.insert(partition.clone());
                    self.touched.insert(partition);
                    continue;
                }
                // Every reader gets a pass, so that look-ahead's search starves nobody.
                if passes > 0
                    && (bytes >= self.call_bytes
                        || records >= CALL_RECORDS
                        || passes >= CALL_PASSES)
                {
                    more = true;
                    break;
                }
                let passed = ingest.pass(&mut head.reader, position, &mut context);
                (bytes, records, passes) =
                    (bytes + passed.bytes, records + passed.records, passes + 1);
                match passed.error {
                    Some(ReadError::OutOfRange { diverged }) => {
                        let replaced = diverged.map(|from| (partition.clone(), from..*position));
                        self.problems.replaced.extend(replaced);
                        head.stop(std::slice::from_ref(&partition))?;
                        if ingest.moved {
                            self.touched.insert(partition.clone());
                        }
                        self.problems.out_of_range.push(partition);
                        continue;
                    }
                    Some(ReadError::Failed(why)) => self.problems.fail(&partition, why),
                    None => self.problems.clear(&partition),
                }
                self.touched.insert(partition);
            }
        }
        Ok(more)
    }

    /// Works out which topics have more coming, for which lower priorities are to wait. The word
    /// is good for a lease, so it is repeated with each `check`.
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
            let can_read =
                budget.has_room(partition, account) && !self.readers.is_resting(partition, account);
            if std::mem::replace(&mut ingest.could_read, can_read) != can_read && can_read {
                ingest.last_read = std::time::Instant::now();
            }
            // Nobody waits longer than a lease for a reader that gets nothing. And where a topic's
            // room may be taken by lower messages, waiting for room would be waiting for them.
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
