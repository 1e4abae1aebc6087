//! What is left of each partition: the source of its commit.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::batch::Batch;
use super::messages::{At, State};
use super::{Explanation, Scheduler};
use crate::{Delivery, Offset, Offsets, Partition, Standing, Timestamp};

/// How many ranges of unfinished offsets a partition's progress keeps. The commit holds fewer.
const MAX_RANGES: usize = 1024;
const INTERVAL: Duration = Duration::from_millis(100);

/// A partition's unfinished work. It may be a little old, which only makes it name too much.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub partition: Partition,
    /// What is not finished, staged or not.
    pub standing: Standing,
    /// The staged message that holds the commit position, if one does.
    pub holder: Option<Explanation>,
    /// How many messages wait for an operator, and the first of them.
    pub held: u64,
    pub first_held: Option<Explanation>,
    pub newest_finished: Offset,
    /// Under at-most-once, the highest commit that the prioritizer has been told of.
    pub released: Offset,
}

impl Progress {
    /// The progress of a partition that has just been opened.
    pub fn opened(partition: Partition, standing: Standing) -> Self {
        Self {
            partition,
            standing,
            holder: None,
            held: 0,
            first_held: None,
            newest_finished: -1,
            released: 0,
        }
    }
}

impl Scheduler {
    pub(super) fn record_progress(&mut self, now: Timestamp) {
        for source in std::mem::take(&mut self.progressed) {
            let progress = self.progress(source);
            self.decisions.progress.push(progress);
        }
        // It visits every batch, so it is done less often the more there are.
        self.next_progress =
            now + INTERVAL + Duration::from_micros(5 * self.messages.batch_count());
    }

    pub(super) fn progress(&self, source: u32) -> Progress {
        let source = &self.sources[source as usize];
        let mut standing = source.staged.standing.clone();
        standing.version += self.totals.done + self.totals.dead;
        standing.ahead = match self.settings.delivery {
            Delivery::AtMostOnce => {
                standing.ahead.max(source.release.wanted).max(source.release.confirmed)
            }
            _ => 0,
        };
        let mut left: Vec<_> = standing.left.iter().map(|left| left.ranges().to_vec()).collect();
        let (mut lowest, mut first_held, mut held) = (None, None, 0);
        let keep_lower = |kept: &mut Option<(Offset, At)>, offset, at| {
            *kept = Some(kept.map_or((offset, at), |kept| kept.min((offset, at))));
        };
        for &(_, handle) in &source.batches {
            let batch = self.messages.batch(handle);
            let Some((first, _)) = batch.open().next() else { continue };
            keep_lower(&mut lowest, first.offset, At { batch: handle, slot: first.slot });
            for &slot in batch.notes.keys() {
                let at = At { batch: handle, slot };
                if self.messages.state(at) == State::Held {
                    held += 1;
                    keep_lower(&mut first_held, self.messages.entry(at).offset, at);
                }
            }
            // With look-ahead a batch has one priority. Under other rules its priority means nothing.
            let own = batch.index.labelling == standing.labelling && left.len() > 1;
            for (cursor, ranges) in left.iter_mut().enumerate() {
                if !own || cursor == first.priority.index() {
                    add_unfinished(batch, ranges);
                }
            }
        }
        let limit = MAX_RANGES / left.len().max(1);
        standing.left = left.into_iter().map(Offsets::from).collect();
        standing.left.iter_mut().for_each(|left| left.join_highest(limit));
        let holder = lowest.filter(|(offset, _)| *offset == standing.position());
        Progress {
            partition: source.staged.partition.clone(),
            holder: holder.map(|(_, at)| self.explain_at(at)),
            held,
            first_held: first_held.map(|(_, at)| self.explain_at(at)),
            newest_finished: source.newest_finished,
            released: source.release.confirmed,
            standing,
        }
    }
}

/// Adds ranges that cover the batch's unfinished messages and none of its finished ones.
fn add_unfinished(batch: &Batch, ranges: &mut Vec<Range<Offset>>) {
    if batch.unfinished as usize == batch.cells.len() && batch.dense {
        return ranges.push(batch.first_offset..batch.last_offset() + 1);
    }
    let mut next_slot = None;
    for (entry, _) in batch.open() {
        match ranges.last_mut() {
            Some(last) if next_slot == Some(entry.slot) => last.end = entry.offset + 1,
            _ => ranges.push(entry.offset..entry.offset + 1),
        }
        next_slot = Some(entry.slot + 1);
    }
}
