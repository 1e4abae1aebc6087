//! Decides what the committer does with a partition, by comparing Redis with Kafka.
//!
//! Normally Redis is ahead, and its unfinished offsets are committed to Kafka. If Redis has lost
//! its state, the offset was moved or the log has changed, the partition is *opened* instead: its
//! state in Redis starts afresh. A seek or a changed log also starts a new *generation*, and
//! offsets from different generations cannot be compared. [`reconcile`] holds the whole decision.

use std::collections::BTreeMap;

use crate::{
    Offset, PartitionCheckpoint, PauseHistory, Start, Timestamp, TopicId, UnfinishedOffsets,
};

/// What Offramp writes into a commit's metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommitMetadata {
    pub queue: String,
    pub unfinished: UnfinishedOffsets,
    /// Under `start = "committed"`, some partitions that the queue began with still have no offset.
    /// A restart must not take those for partitions that have appeared later.
    pub awaits_offsets: bool,
    /// The pauses and resumes that concern this partition.
    pub pauses: PauseHistory,
    /// If the queue has a checkpoint: an offset of the state topic that lies at or before it.
    pub checkpoint: Option<Offset>,
}

impl CommitMetadata {
    pub fn new(queue: &str, unfinished: UnfinishedOffsets) -> Self {
        Self {
            queue: queue.to_owned(),
            unfinished,
            awaits_offsets: false,
            pauses: PauseHistory::default(),
            checkpoint: None,
        }
    }
}

/// A group's commit for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub offset: Offset,
    /// `None` if another consumer or a tool made the commit.
    pub metadata: Option<CommitMetadata>,
}

/// The identity and the offset range of a partition's log, as its broker reports them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionLog {
    pub topic_id: TopicId,
    pub start: Offset,
    /// `None` if no leader has answered, or only one that has been replaced.
    pub end: Option<Offset>,
}

/// What Redis (`stored`) and Kafka (all the rest) say about a partition.
///
/// Read `commit` first, then `stored`, then `log`. The commit trails Redis, and Redis trails the
/// log, so in another order normal progress could look as if Redis or the log had lost data.
#[derive(Clone, Copy, Debug)]
pub struct PartitionFacts<'a> {
    pub stored: Option<&'a UnfinishedOffsets>,
    pub commit: Option<&'a Commit>,
    pub checkpoint: Option<&'a PartitionCheckpoint>,
    pub log: PartitionLog,
    /// For some leader epochs that have ended, the offset after the log's last record of each.
    pub epoch_ends: Option<&'a BTreeMap<i32, Offset>>,
}

/// What to do about a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommitStep {
    /// Redis has the newest state, which is to be committed unless Kafka has it already.
    Commit,
    /// Write this state to Kafka, and only then open the partition in Redis with it. After a crash
    /// between the two steps, the next round finds it in Kafka and opens the partition from there.
    Open(Box<PartitionCheckpoint>, OpenCause),
    /// The commit's metadata names this other queue, so the group is not ours to change.
    Taken(String),
    /// There is no commit, and `start` forbids choosing one.
    NoOffsets,
    /// Nothing can be decided until the log's end is known.
    Wait,
}

/// Why a partition is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenCause {
    /// The group has never read it.
    New,
    /// Another consumer's commit is taken over.
    Adopted,
    /// Redis has forgotten it.
    StateLost,
    /// A seek or an outside tool has moved the group's offset.
    Seek,
    /// The topic was re-created.
    Recreated,
    /// Records from this offset on were read, and the log no longer has them.
    Truncated(Offset),
}

/// Decides the committer's next step for one partition of `queue`. `start` applies only if neither
/// Redis nor the group knows the partition.
pub fn reconcile(
    queue: &str,
    start: Start,
    found: PartitionFacts<'_>,
    now: Timestamp,
) -> CommitStep {
    let PartitionFacts { stored, commit, checkpoint, log, .. } = found;
    // A tool that moves an offset may leave the old metadata in place. Metadata that does not match
    // the committed offset is therefore ignored.
    let metadata = commit.and_then(|commit| {
        commit.metadata.as_ref().filter(|metadata| metadata.unfinished.commit() == commit.offset)
    });
    if let Some(metadata) = metadata.filter(|metadata| metadata.queue != queue) {
        return CommitStep::Taken(metadata.queue.clone());
    }
    let committed = metadata.map(|metadata| &metadata.unfinished);
    let in_kafka = checkpoint.map(|saved| &saved.unfinished).into_iter().chain(committed);
    let highest = in_kafka.clone().chain(stored).map(|unfinished| unfinished.generation).max();
    let next_generation = |at| UnfinishedOffsets::next_generation(at, log.topic_id, highest, now);
    let open_at = |offset, cause| match log.end {
        Some(_) => CommitStep::Open(Box::new(next_generation(offset).into()), cause),
        None => CommitStep::Wait,
    };
    let end = log.end.unwrap_or(Offset::MAX);

    // The group's offsets decide where a partition starts, as they do for any consumer. So the
    // checkpoint counts only beside a commit of Offramp's, or beside a state in Redis.
    let order = |unfinished: &&UnfinishedOffsets| (unfinished.recency(), unfinished.position());
    let newest = match (commit, committed, in_kafka.chain(stored).max_by_key(order)) {
        (Some(commit), None, _) if commit.offset > end => {
            return open_at(log.start, OpenCause::Recreated);
        }
        (Some(commit), None, _) => {
            return open_at(commit.offset, stored.map_or(OpenCause::Adopted, |_| OpenCause::Seek));
        }
        (.., Some(newest)) if committed.or(stored).is_some() => newest,
        _ => {
            return match start {
                Start::Earliest => open_at(log.start, OpenCause::New),
                Start::Latest => open_at(end, OpenCause::New),
                Start::Committed => CommitStep::NoOffsets,
            };
        }
    };
    let newest_state = || {
        let mut state = Box::new(PartitionCheckpoint::newest(checkpoint, newest));
        committed.into_iter().for_each(|committed| state.unfinished.keep_ahead_of(committed));
        state
    };

    let truncated_at = found.truncation(newest);
    // Without topic ids, a shorter log cannot be told from a new one.
    let has_ids = newest.topic_id == log.topic_id && log.topic_id != TopicId::default();
    if newest.topic_id.contradicts(log.topic_id) || (truncated_at.is_some() && !has_ids) {
        return open_at(log.start, OpenCause::Recreated);
    }
    if let Some(offset) = truncated_at {
        let (mut state, next) = (newest_state(), next_generation(offset));
        state.truncate(offset);
        (state.unfinished.generation, state.unfinished.version) = next.recency();
        return CommitStep::Open(state, OpenCause::Truncated(offset));
    }
    let cause = match stored {
        Some(stored) if order(&stored) == order(&newest) => return CommitStep::Commit,
        Some(stored) if stored.generation < newest.generation => OpenCause::Seek,
        _ => OpenCause::StateLost,
    };
    let mut state = newest_state();
    state.unfinished.version += UnfinishedOffsets::RESTART_STEP;
    CommitStep::Open(state, cause)
}

impl PartitionFacts<'_> {
    /// The offset from which the log differs from what was read of it, if it does.
    fn truncation(&self, unfinished: &UnfinishedOffsets) -> Option<Offset> {
        let (end, read) = (self.log.end?, unfinished.read_end);
        let epoch_end = read.and_then(|read| {
            self.epoch_ends?.get(&read.leader_epoch).copied().filter(|&end| end < read.offset)
        });
        let reached = unfinished.furthest().max(unfinished.committed_ahead);
        let is_short = reached.max(read.map_or(0, |read| read.offset)) > end;
        epoch_end.into_iter().chain(is_short.then_some(end)).min()
    }
}
