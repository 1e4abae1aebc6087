//! What the committer does about a partition, given what Kafka and Redis each say of it.

use crate::{Offset, Standing, Timestamp, TopicId};

/// Where a group without offsets begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
    /// It does not: the queue waits for offsets.
    Committed,
}

/// What Offramp writes into a commit's metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    pub queue: String,
    pub standing: Standing,
    /// Under `start = "committed"`, some partitions that the queue began with still have no offset.
    /// A restart must not take those for partitions that have appeared later.
    pub awaits_offsets: bool,
    /// The last change of the queue's pauses after which this partition was not paused; or zero.
    pub unpaused_at: Timestamp,
}

impl Mark {
    pub fn new(queue: &str, standing: Standing) -> Self {
        Self { queue: queue.to_owned(), standing, awaits_offsets: false, unpaused_at: Timestamp(0) }
    }
}

/// A group's commit for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub offset: Offset,
    /// Absent if something else than Offramp committed.
    pub mark: Option<Mark>,
}

/// A partition as its broker has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Log {
    pub topic_id: TopicId,
    pub start: Offset,
    /// `None` if no leader has answered, or only one that has been replaced.
    pub end: Option<Offset>,
}

/// All that is known of a partition. Read `commit`, then `stored`, then `log`: each follows the
/// next, and one that was read too late would look as if Redis or the log had gone back.
#[derive(Clone, Copy, Debug)]
pub struct Found<'a> {
    pub stored: Option<&'a Standing>,
    pub commit: Option<&'a Commit>,
    pub log: Log,
}

/// What to do about a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Kafka has nothing to learn.
    Rest,
    Commit(Standing),
    /// Commit this, and only then open the partition with it.
    Open(Standing, Cause),
    /// The commit carries the mark of this other queue.
    Taken(String),
    /// There is no commit, and `start` forbids choosing one.
    NoOffsets,
    /// Nothing can be decided until the log's end is known.
    Wait,
}

/// Why a partition is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The group has never read it.
    New,
    /// Another consumer's commit is taken over.
    Adopted,
    /// Redis has forgotten it.
    StateLost,
    /// Its offset was moved.
    Sought,
    /// It is not the log that was being read.
    Recreated,
}

pub fn reconcile(queue: &str, start: Start, found: Found<'_>) -> Step {
    let Found { stored, commit, log } = found;
    // A tool that moves an offset may leave the metadata; the mark then no longer matches.
    let mark = commit.and_then(|commit| {
        commit.mark.as_ref().filter(|mark| mark.standing.commit() == commit.offset)
    });
    if let Some(mark) = mark.filter(|mark| mark.queue != queue) {
        return Step::Taken(mark.queue.clone());
    }
    let ours = mark.map(|mark| &mark.standing);
    let newest = stored.into_iter().chain(ours).map(|standing| standing.generation).max();
    let anew = |offset, cause| {
        let generation = newest.map_or(0, |generation| generation + 1);
        let standing = Standing::at(offset, generation, log.topic_id);
        if log.end.is_some() { Step::Open(standing, cause) } else { Step::Wait }
    };
    let end = log.end.unwrap_or(Offset::MAX);
    let is_void = |standing: &Standing| {
        standing.topic_id.contradicts(log.topic_id) || standing.furthest().max(standing.ahead) > end
    };
    // The same log, cut short, has had everything below the standing handled already.
    let restart = |standing: &Standing| match standing.topic_id == log.topic_id
        && log.topic_id != TopicId::default()
    {
        true => anew(standing.commit().min(end).max(log.start), Cause::Recreated),
        false => anew(log.start, Cause::Recreated),
    };
    let follow = |ours: &Standing, cause| match is_void(ours) {
        true => restart(ours),
        false => Step::Open(ours.clone(), cause),
    };

    match (stored, commit, ours) {
        (_, Some(commit), None) if commit.offset > end => anew(log.start, Cause::Recreated),
        (None, Some(commit), None) => anew(commit.offset, Cause::Adopted),
        (Some(_), Some(commit), None) => anew(commit.offset, Cause::Sought),
        (None, _, Some(ours)) => follow(ours, Cause::StateLost),
        (Some(stored), _, Some(ours)) if ours.generation > stored.generation => {
            follow(ours, Cause::Sought)
        }
        (Some(stored), ..) if is_void(stored) => restart(stored),
        // Redis came back with an older state than was committed from it.
        (Some(stored), _, Some(ours))
            if ours.generation == stored.generation
                && (ours.position() > stored.position() || ours.version > stored.version) =>
        {
            follow(ours, Cause::StateLost)
        }
        (Some(stored), _, Some(ours)) if stored == ours => Step::Rest,
        (Some(stored), ..) => Step::Commit(stored.clone()),
        (None, None, None) => match start {
            Start::Earliest => anew(log.start, Cause::New),
            Start::Latest => anew(end, Cause::New),
            Start::Committed => Step::NoOffsets,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: TopicId = TopicId([1; 16]);
    const LOG: Log = Log { topic_id: ID, start: 10, end: Some(100) };

    fn at(offset: Offset, generation: u32) -> Standing {
        Standing::at(offset, generation, ID)
    }

    fn ours(offset: Offset, generation: u32) -> Option<Commit> {
        let mark = Mark::new("q", at(offset, generation));
        Some(Commit { offset, mark: Some(mark) })
    }

    fn foreign(offset: Offset) -> Option<Commit> {
        Some(Commit { offset, mark: None })
    }

    fn step(stored: Option<Standing>, commit: Option<Commit>) -> Step {
        let found = Found { stored: stored.as_ref(), commit: commit.as_ref(), log: LOG };
        reconcile("q", Start::Earliest, found)
    }

    #[test]
    fn redis_leads_within_a_generation() {
        assert_eq!(step(Some(at(50, 1)), ours(50, 1)), Step::Rest);
        assert_eq!(step(Some(at(50, 1)), ours(20, 1)), Step::Commit(at(50, 1)));
        assert_eq!(step(Some(at(50, 1)), ours(90, 0)), Step::Commit(at(50, 1)));
        assert_eq!(step(Some(at(50, 1)), None), Step::Commit(at(50, 1)));
    }

    #[test]
    fn kafka_leads_when_redis_has_forgotten() {
        assert_eq!(step(None, ours(50, 1)), Step::Open(at(50, 1), Cause::StateLost));
        assert_eq!(step(Some(at(20, 1)), ours(50, 1)), Step::Open(at(50, 1), Cause::StateLost));
        assert_eq!(step(Some(at(70, 1)), ours(50, 2)), Step::Open(at(50, 2), Cause::Sought));
    }

    #[test]
    fn a_foreign_commit_is_adopted_or_honoured() {
        assert_eq!(step(None, foreign(40)), Step::Open(at(40, 0), Cause::Adopted));
        assert_eq!(step(Some(at(70, 1)), foreign(40)), Step::Open(at(40, 2), Cause::Sought));
        let moved = ours(70, 1).map(|commit| Commit { offset: 40, ..commit });
        assert_eq!(step(Some(at(70, 1)), moved), Step::Open(at(40, 2), Cause::Sought));
    }

    #[test]
    fn another_log_starts_a_new_generation() {
        let recreated = Step::Open(at(10, 2), Cause::Recreated);
        assert_eq!(step(Some(Standing::at(50, 1, TopicId([2; 16]))), None), recreated);
    }

    #[test]
    fn a_truncated_log_is_not_read_again() {
        let truncated = Step::Open(at(100, 2), Cause::Recreated);
        assert_eq!(step(Some(at(101, 1)), None), truncated);
        assert_eq!(step(None, ours(101, 1)), truncated);
    }

    #[test]
    fn without_the_logs_end_redis_is_still_compared_with_the_commit() {
        let step = |stored: Standing, commit: Option<Commit>| {
            let log = Log { end: None, ..LOG };
            let found = Found { stored: Some(&stored), commit: commit.as_ref(), log };
            reconcile("q", Start::Earliest, found)
        };
        assert_eq!(step(at(500, 1), ours(50, 1)), Step::Commit(at(500, 1)));
        assert_eq!(step(at(20, 1), ours(50, 1)), Step::Open(at(50, 1), Cause::StateLost));
        assert_eq!(step(at(20, 1), foreign(50)), Step::Wait);
    }

    #[test]
    fn an_older_state_is_noticed_while_one_message_holds_the_position() {
        let newer = Standing { version: 9, ..at(50, 1) };
        let commit = Commit { offset: 50, mark: Some(Mark::new("q", newer.clone())) };
        assert_eq!(step(Some(at(50, 1)), Some(commit)), Step::Open(newer, Cause::StateLost));
    }

    #[test]
    fn start_applies_only_without_any_state() {
        let with = |start| reconcile("q", start, Found { stored: None, commit: None, log: LOG });
        assert_eq!(with(Start::Earliest), Step::Open(at(10, 0), Cause::New));
        assert_eq!(with(Start::Latest), Step::Open(at(100, 0), Cause::New));
        assert_eq!(with(Start::Committed), Step::NoOffsets);
    }

    #[test]
    fn another_queues_group_is_left_alone() {
        let commit = ours(50, 0);
        let found = Found { stored: None, commit: commit.as_ref(), log: LOG };
        assert_eq!(reconcile("other", Start::Earliest, found), Step::Taken("q".into()));
    }
}
