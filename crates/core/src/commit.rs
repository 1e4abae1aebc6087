//! Decides what the committer does with a partition, by comparing Redis with Kafka.
//!
//! Normally Redis is ahead, and its unfinished offsets are committed to Kafka. If Redis has lost
//! its state, the offset was moved or the topic was re-created, the partition is *opened* instead:
//! its state in Redis starts afresh. A seek or a re-creation also starts a new *generation*, and
//! offsets from different generations cannot be compared. [`reconcile`] holds the whole decision.

use crate::{Offset, Progress, Start, Timestamp, TopicId, UnfinishedOffsets};

/// What Offramp writes into a commit's metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommitMetadata {
    pub queue: String,
    pub unfinished: UnfinishedOffsets,
    /// Under `start = "committed"`, some partitions that the queue began with still have no offset.
    /// A restart must not take those for partitions that have appeared later.
    pub awaits_offsets: bool,
    /// The time of the last change to the queue's pauses that left this partition unpaused, or
    /// zero. If Redis is restored with an older pause, this shows that the pause was lifted.
    pub unpaused_at: Timestamp,
}

impl CommitMetadata {
    pub fn new(queue: &str, unfinished: UnfinishedOffsets) -> Self {
        Self {
            queue: queue.to_owned(),
            unfinished,
            awaits_offsets: false,
            unpaused_at: Timestamp(0),
        }
    }
}

impl Progress {
    /// Under at-most-once, keeps the commit from moving backwards. The commit is ahead of the work
    /// there, and a prioritizer that has just taken over does not know by how much.
    pub fn keep_ahead_of(&mut self, commit: Option<&Commit>) {
        let committed = commit.and_then(|commit| commit.metadata.as_ref()).map(|of| &of.unfinished);
        if let Some(committed) = committed.filter(|of| of.generation == self.unfinished.generation)
        {
            let ahead = &mut self.unfinished.committed_ahead;
            *ahead = committed.committed_ahead.max(*ahead);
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

/// What Redis (`stored`) and Kafka (`commit` and `log`) say about a partition.
///
/// Read `commit` first, then `stored`, then `log`. The commit trails Redis, and Redis trails the
/// log, so in another order normal progress could look as if Redis or the log had lost data.
#[derive(Clone, Copy, Debug)]
pub struct PartitionFacts<'a> {
    pub stored: Option<&'a UnfinishedOffsets>,
    pub commit: Option<&'a Commit>,
    pub log: PartitionLog,
}

/// What to do about a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommitStep {
    /// Kafka's commit is up to date.
    Nothing,
    Commit(UnfinishedOffsets),
    /// Commit these offsets, and only then open the partition in Redis with them. After a crash
    /// between the two steps, the next round finds the commit and opens the partition from it.
    Open(UnfinishedOffsets, OpenCause),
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
    /// The topic was re-created, or its log was truncated.
    Recreated,
}

/// Decides the committer's next step for one partition of `queue`. `start` applies only if neither
/// Redis nor Kafka knows the partition.
pub fn reconcile(queue: &str, start: Start, found: PartitionFacts<'_>) -> CommitStep {
    let PartitionFacts { stored, commit, log } = found;
    // A tool that moves an offset may leave the old metadata in place. Metadata that does not match
    // the committed offset is therefore ignored.
    let metadata = commit.and_then(|commit| {
        commit.metadata.as_ref().filter(|metadata| metadata.unfinished.commit() == commit.offset)
    });
    if let Some(metadata) = metadata.filter(|metadata| metadata.queue != queue) {
        return CommitStep::Taken(metadata.queue.clone());
    }
    let ours = metadata.map(|metadata| &metadata.unfinished);
    let newest = stored.into_iter().chain(ours).map(|unfinished| unfinished.generation).max();
    let open_new_generation = |offset, cause| {
        let generation = newest.map_or(0, |generation| generation + 1);
        let unfinished = UnfinishedOffsets::at(offset, generation, log.topic_id);
        if log.end.is_some() { CommitStep::Open(unfinished, cause) } else { CommitStep::Wait }
    };
    let end = log.end.unwrap_or(Offset::MAX);
    // Offsets are invalid if they belong to another topic id or lie beyond the end of the log.
    let is_invalid = |unfinished: &UnfinishedOffsets| {
        unfinished.topic_id.contradicts(log.topic_id)
            || unfinished.furthest().max(unfinished.committed_ahead) > end
    };
    // If the topic id is unchanged, the log was only truncated. Everything below the lowest
    // unfinished offset has been handled, so reading resumes there and not at the log's start.
    let open_changed_log = |unfinished: &UnfinishedOffsets| match unfinished.topic_id
        == log.topic_id
        && log.topic_id != TopicId::default()
    {
        true => {
            open_new_generation(unfinished.commit().min(end).max(log.start), OpenCause::Recreated)
        }
        false => open_new_generation(log.start, OpenCause::Recreated),
    };
    let open_from_commit = |ours: &UnfinishedOffsets, cause| match is_invalid(ours) {
        true => open_changed_log(ours),
        false => CommitStep::Open(ours.clone(), cause),
    };

    match (stored, commit, ours) {
        // A commit without our metadata was made by another consumer or by a tool.
        (_, Some(commit), None) if commit.offset > end => {
            open_new_generation(log.start, OpenCause::Recreated)
        }
        (None, Some(commit), None) => open_new_generation(commit.offset, OpenCause::Adopted),
        (Some(_), Some(commit), None) => open_new_generation(commit.offset, OpenCause::Seek),
        (None, _, Some(ours)) => open_from_commit(ours, OpenCause::StateLost),
        (Some(stored), _, Some(ours)) if ours.generation > stored.generation => {
            open_from_commit(ours, OpenCause::Seek)
        }
        (Some(stored), ..) if is_invalid(stored) => open_changed_log(stored),
        // The commit is newer than the state in Redis, so Redis was restored or has failed over.
        (Some(stored), _, Some(ours))
            if ours.generation == stored.generation
                && (ours.position() > stored.position() || ours.version > stored.version) =>
        {
            open_from_commit(ours, OpenCause::StateLost)
        }
        (Some(stored), _, Some(ours)) if stored == ours => CommitStep::Nothing,
        (Some(stored), ..) => CommitStep::Commit(stored.clone()),
        (None, None, None) => match start {
            Start::Earliest => open_new_generation(log.start, OpenCause::New),
            Start::Latest => open_new_generation(end, OpenCause::New),
            Start::Committed => CommitStep::NoOffsets,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: TopicId = TopicId([1; 16]);
    const LOG: PartitionLog = PartitionLog { topic_id: ID, start: 10, end: Some(100) };

    fn at(offset: Offset, generation: u32) -> UnfinishedOffsets {
        UnfinishedOffsets::at(offset, generation, ID)
    }

    fn ours(offset: Offset, generation: u32) -> Option<Commit> {
        let metadata = CommitMetadata::new("q", at(offset, generation));
        Some(Commit { offset, metadata: Some(metadata) })
    }

    fn foreign(offset: Offset) -> Option<Commit> {
        Some(Commit { offset, metadata: None })
    }

    fn step(stored: Option<UnfinishedOffsets>, commit: Option<Commit>) -> CommitStep {
        let found = PartitionFacts { stored: stored.as_ref(), commit: commit.as_ref(), log: LOG };
        reconcile("q", Start::Earliest, found)
    }

    #[test]
    fn redis_leads_within_a_generation() {
        assert_eq!(step(Some(at(50, 1)), ours(50, 1)), CommitStep::Nothing);
        assert_eq!(step(Some(at(50, 1)), ours(20, 1)), CommitStep::Commit(at(50, 1)));
        assert_eq!(step(Some(at(50, 1)), ours(90, 0)), CommitStep::Commit(at(50, 1)));
        assert_eq!(step(Some(at(50, 1)), None), CommitStep::Commit(at(50, 1)));
    }

    #[test]
    fn kafka_leads_when_redis_has_forgotten() {
        assert_eq!(step(None, ours(50, 1)), CommitStep::Open(at(50, 1), OpenCause::StateLost));
        assert_eq!(
            step(Some(at(20, 1)), ours(50, 1)),
            CommitStep::Open(at(50, 1), OpenCause::StateLost)
        );
        assert_eq!(
            step(Some(at(70, 1)), ours(50, 2)),
            CommitStep::Open(at(50, 2), OpenCause::Seek)
        );
    }

    #[test]
    fn a_foreign_commit_is_adopted_or_honoured() {
        assert_eq!(step(None, foreign(40)), CommitStep::Open(at(40, 0), OpenCause::Adopted));
        assert_eq!(
            step(Some(at(70, 1)), foreign(40)),
            CommitStep::Open(at(40, 2), OpenCause::Seek)
        );
        let moved = ours(70, 1).map(|commit| Commit { offset: 40, ..commit });
        assert_eq!(step(Some(at(70, 1)), moved), CommitStep::Open(at(40, 2), OpenCause::Seek));
    }

    #[test]
    fn another_log_starts_a_new_generation() {
        let recreated = CommitStep::Open(at(10, 2), OpenCause::Recreated);
        assert_eq!(step(Some(UnfinishedOffsets::at(50, 1, TopicId([2; 16]))), None), recreated);
    }

    #[test]
    fn a_truncated_log_is_not_read_again() {
        let truncated = CommitStep::Open(at(100, 2), OpenCause::Recreated);
        assert_eq!(step(Some(at(101, 1)), None), truncated);
        assert_eq!(step(None, ours(101, 1)), truncated);
    }

    #[test]
    fn without_the_logs_end_redis_is_still_compared_with_the_commit() {
        let step = |stored: UnfinishedOffsets, commit: Option<Commit>| {
            let log = PartitionLog { end: None, ..LOG };
            let found = PartitionFacts { stored: Some(&stored), commit: commit.as_ref(), log };
            reconcile("q", Start::Earliest, found)
        };
        assert_eq!(step(at(500, 1), ours(50, 1)), CommitStep::Commit(at(500, 1)));
        assert_eq!(step(at(20, 1), ours(50, 1)), CommitStep::Open(at(50, 1), OpenCause::StateLost));
        assert_eq!(step(at(20, 1), foreign(50)), CommitStep::Wait);
    }

    #[test]
    fn an_older_state_is_noticed_while_one_message_holds_the_position() {
        let newer = UnfinishedOffsets { version: 9, ..at(50, 1) };
        let commit = Commit { offset: 50, metadata: Some(CommitMetadata::new("q", newer.clone())) };
        assert_eq!(
            step(Some(at(50, 1)), Some(commit)),
            CommitStep::Open(newer, OpenCause::StateLost)
        );
    }

    #[test]
    fn start_applies_only_without_any_state() {
        let with =
            |start| reconcile("q", start, PartitionFacts { stored: None, commit: None, log: LOG });
        assert_eq!(with(Start::Earliest), CommitStep::Open(at(10, 0), OpenCause::New));
        assert_eq!(with(Start::Latest), CommitStep::Open(at(100, 0), OpenCause::New));
        assert_eq!(with(Start::Committed), CommitStep::NoOffsets);
    }

    #[test]
    fn another_queues_group_is_left_alone() {
        let commit = ours(50, 0);
        let found = PartitionFacts { stored: None, commit: commit.as_ref(), log: LOG };
        assert_eq!(reconcile("other", Start::Earliest, found), CommitStep::Taken("q".into()));
    }
}
