//! Reads the values whose layout has changed since version 0.1.0 stored them. Each function takes
//! the stored fields in their order. A value keeps its old layout until it is next written.
//!
//! That version had a cursor for each priority, and so a list of unfinished offsets for each.

use std::time::Duration;

use offramp_core::{
    Action, BatchId, Command, CommitMetadata, Cursor, IngestPosition, LookAheadCommit,
    LookAheadSpan, MessageDetails, MessageRef, Offset, Offsets, Outcome, Partition, Priority,
    PriorityCounts, PriorityRules, Progress, Release, Report, RetryState, Selector, StagedPayload,
    Summary, Timestamp, Token, TopicId, Totals, UnfinishedOffsets, WaitingFor,
};

/// For each cursor, the start and the end of each range.
type Ranges = Vec<Vec<(Offset, Offset)>>;
type Unfinished = (u32, TopicId, u64, Ranges, Offset, u64);
/// The rules and whether one cursor served all priorities, their hash, the offset at which the next
/// rules begin, and the cursors.
type Span = ((PriorityRules, bool), u64, Offset, Ranges);

fn by_priority(ranges: Ranges) -> Vec<Offsets> {
    let offsets = |ranges: Vec<_>| ranges.into_iter().map(|(start, end)| start..end).collect();
    ranges.into_iter().map(offsets).collect()
}

fn unfinished(fields: Unfinished) -> UnfinishedOffsets {
    let (generation, topic_id, _, ranges, committed_ahead, version) = fields;
    let offsets = Offsets::union(&by_priority(ranges));
    UnfinishedOffsets {
        generation,
        topic_id,
        offsets,
        committed_ahead,
        version,
        ..Default::default()
    }
}

pub(crate) fn metadata(
    fields: (String, u32, TopicId, [u8; 8], Offset, u64, Vec<Offsets>),
) -> CommitMetadata {
    let (queue, generation, topic_id, hash, committed_ahead, version, by_priority) = fields;
    let (rules_hash, offsets) = (u64::from_le_bytes(hash), Offsets::union(&by_priority));
    let differs = by_priority.iter().any(|of_one| *of_one != offsets);
    let look_ahead = differs.then_some(LookAheadCommit { rules_hash, by_priority });
    let rest = unfinished((generation, topic_id, 0, Vec::new(), committed_ahead, version));
    CommitMetadata::new(&queue, UnfinishedOffsets { offsets, look_ahead, ..rest })
}

pub(crate) fn cursor(fields: (u32, Token, TopicId, Vec<Span>, u64, Offset, u64)) -> Cursor {
    let (generation, epoch, topic_id, spans, scattered, committed_ahead, version) = fields;
    let (mut offsets, mut look_ahead, mut start) = (Offsets::default(), Vec::new(), 0);
    for ((rules, _), _, end, ranges) in spans {
        let by_priority = by_priority(ranges);
        let of_all = Offsets::union(&by_priority);
        if by_priority.iter().any(|of_one| *of_one != of_all) {
            let furthest = by_priority.iter().filter_map(Offsets::last_start).max();
            let end = furthest.filter(|_| end == Offset::MAX).unwrap_or(end);
            look_ahead.push(LookAheadSpan { start, end, rules, by_priority });
        }
        (offsets, start) = (Offsets::union([&offsets, &of_all]), end);
    }
    Cursor {
        generation,
        epoch,
        topic_id,
        offsets,
        scattered,
        committed_ahead,
        version,
        read_end: None,
        look_ahead,
        restored: None,
    }
}

pub(crate) fn position(fields: (Partition, Token, Unfinished, bool, u64)) -> IngestPosition {
    let (partition, epoch, unread, more_coming, unknown_priorities) = fields;
    let (unread, unreadable) = (unfinished(unread), Default::default());
    IngestPosition {
        partition,
        epoch,
        unread,
        more_coming,
        unknown_priorities,
        unreadable,
        filtered: 0,
    }
}

type Message = Option<(Offset, String, Timestamp, WaitingFor, RetryState, StagedPayload)>;

fn details(message: Message) -> Option<MessageDetails> {
    let (offset, priority, staged_at, waiting_for, history, staged) = message?;
    Some(MessageDetails { offset, priority, staged_at, waiting_for, history, staged: Some(staged) })
}

/// The last field was the commit that at-most-once had confirmed. A new prioritizer asks anew.
pub(crate) fn progress(
    fields: (Partition, Unfinished, Message, u64, Message, Offset, Offset),
) -> Progress {
    let (partition, offsets, holder, held, first_held, newest_finished, _) = fields;
    Progress {
        partition,
        unfinished: unfinished(offsets),
        needs_checkpoint: false,
        holder: details(holder),
        held,
        first_held: details(first_held),
        newest_finished,
        release_request: None,
        needs_ingestor: false,
        backlog_start: None,
    }
}

pub(crate) fn summary(fields: (Totals, u64, Option<Priority>, Vec<PriorityCounts>)) -> Summary {
    let (totals, batches, unread_priority, priorities) = fields;
    let version = totals.done.saturating_add(totals.dead);
    Summary { totals, version, batches, unread_priority, priorities, ..Summary::default() }
}

type Outcomes = Vec<(MessageRef, Outcome)>;
type Starts = Vec<(MessageRef, Timestamp)>;
type ReportFields = (Vec<BatchId>, Vec<(u32, u16)>, Outcomes, bool, Starts, u64, Duration);

pub(crate) fn report(fields: ReportFields) -> Report {
    let (batches, done, others, letters, starts, handled, busy) = fields;
    Report { batches, done, others, letters, starts, handled, busy, ..Report::default() }
}

/// It named a generation and a commit, and so answers no request of today's.
pub(crate) fn release((partition, _, _): (Partition, u32, Offset)) -> Release {
    Release { partition, request: Token(0) }
}

/// It has no id, since nobody waits for its reply.
pub(crate) fn command((partition, offset, action): (Partition, Offset, Action)) -> Command {
    Command { id: Token(0), selector: Selector::Message { partition, offset }, action }
}
