//! At-most-once: a message is handed out only after Kafka's commit has passed it.
//!
//! The commit runs about a second's work ahead. Whatever lies below it and is not known to be
//! finished may have run, so after a loss of Redis it becomes a dead letter instead of running.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::Scheduler;
use super::messages::{At, State};
use crate::{Delivery, Fate, Offset, Partition, Priority, Reason, Timestamp};

/// The fewest messages that one commit releases, if there are that many.
const SMALLEST_STEP: u64 = 32;
const AHEAD: Duration = Duration::from_secs(1);

/// One partition's commit, and the messages that wait for it.
#[derive(Debug, Default)]
pub(super) struct Release {
    /// Kafka has confirmed a commit of this.
    pub confirmed: Offset,
    /// The committer is asked for this.
    pub wanted: Offset,
    /// A commit of this would release every message that waits for nothing else.
    frees_all: Offset,
    /// By priority, in the order of their offsets. An operator may since have dealt with one.
    waiting: [VecDeque<(Offset, At)>; Priority::LIMIT],
}

/// How fast the workers take messages.
#[derive(Debug, Default)]
pub(super) struct Demand {
    /// When the count of handled messages was last noted, and what it was.
    noted: (Timestamp, u64),
    last_second: u64,
    /// A worker with a free slot has found the lanes empty.
    pub hungry: bool,
}

impl Scheduler {
    /// Keeps a message back if the commit has not passed it yet, and says whether it has done so.
    #[inline]
    pub(super) fn withhold(&mut self, at: At) -> bool {
        if self.settings.delivery != Delivery::AtMostOnce {
            return false;
        }
        let (offset, priority) = (self.messages.entry(at).offset, self.messages.priority(at));
        if self.chain_of(at).is_none() {
            self.note_free(at);
        }
        let release = &mut self.sources[self.messages.batch(at.batch).source as usize].release;
        if offset >= release.confirmed {
            let waiting = &mut release.waiting[priority.index()];
            waiting.insert(waiting.partition_point(|(other, _)| *other < offset), (offset, at));
        }
        offset >= release.confirmed
    }

    /// Notes that no earlier message of its key is in this one's way.
    pub(super) fn note_free(&mut self, at: At) {
        let release = &mut self.sources[self.messages.batch(at.batch).source as usize].release;
        release.frees_all = release.frees_all.max(self.messages.entry(at).offset + 1);
    }

    /// Gives up a message that is staged again although it may have run.
    pub(super) fn doubt(&mut self, at: At, now: Timestamp) {
        let source = &self.sources[self.messages.batch(at.batch).source as usize];
        if self.messages.entry(at).offset < source.staged.standing.ahead
            && self.messages.prospects(at).0 == Fate::Open
        {
            self.give_up(
                at,
                Reason::Unknown,
                "Redis was lost after it may have been handed out",
                now,
            );
        }
    }

    pub(super) fn confirm(
        &mut self,
        partition: &Partition,
        generation: u32,
        offset: Offset,
        now: Timestamp,
    ) {
        let Some(&number) = self.source_of.get(partition) else { return };
        let source = &mut self.sources[number as usize];
        if source.staged.standing.generation != generation || offset <= source.release.confirmed {
            return;
        }
        source.release.confirmed = offset;
        let mut passed = Vec::new();
        for waiting in &mut source.release.waiting {
            passed.extend(waiting.drain(..waiting.partition_point(|(other, _)| *other < offset)));
        }
        self.progressed.insert(number);
        for (_, at) in passed {
            if self.messages.state_if_present(at) == Some(State::Withheld) {
                self.place(at, State::Blocked, now);
            }
        }
    }

    /// Asks for a further commit for each priority that is running out of released messages.
    pub(super) fn ask_for_commits(&mut self, now: Timestamp) {
        let (demand, handled) = (&mut self.demand, self.totals.handled);
        let elapsed = now.since(demand.noted.0);
        if elapsed >= AHEAD || now < demand.noted.0 {
            demand.last_second = (handled - demand.noted.1) / elapsed.as_secs().max(1);
            demand.noted = (now, handled);
        }
        let step = demand.last_second.max(handled - demand.noted.1).max(SMALLEST_STEP);
        let hungry = std::mem::take(&mut demand.hungry);
        let mut asking = BTreeSet::new();
        for priority in self.settings.rules.priorities() {
            let has_waiting =
                |source: &&super::Source| !source.release.waiting[priority.index()].is_empty();
            let count = |state| self.messages.count(priority, state);
            // Those that wait their key's turn are released too.
            let released = count(State::Out) + count(State::Following) + count(State::Blocked);
            let is_running_out = released < step / 2;
            if count(State::Withheld) == 0 || !(hungry || is_running_out) {
                continue;
            }
            let share = step.div_ceil(self.sources.iter().filter(has_waiting).count().max(1) as u64)
                as usize;
            for (number, source) in self.sources.iter_mut().enumerate() {
                let waiting = &source.release.waiting[priority.index()];
                let Some(&(last, _)) = waiting.get(share - 1).or(waiting.back()) else { continue };
                // A free slot asks only where there is another key to reach.
                let Release { wanted, confirmed, frees_all, .. } = source.release;
                if last >= wanted && (is_running_out || frees_all > confirmed) {
                    source.release.wanted = last + 1;
                    asking.insert(number as u32);
                }
            }
        }
        for source in asking {
            self.progressed.remove(&source);
            self.decisions.progress.push(self.progress(source));
        }
    }
}
