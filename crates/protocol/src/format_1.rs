//! Reads the values whose layout has changed since version 0.1.0 stored them. Each function takes
//! the stored fields in their order. A value keeps its old layout until it is next written.
//!
//! A cursor is how far a partition has been read, for one priority or for all.

use offramp_core::{
    Action, Command, CommitMetadata, CursorRules, Cursors, IngestPosition, MessageDetails, Offset,
    Offsets, Partition, Priority, PriorityCounts, Progress, Release, RuleSpan, Selector, Summary,
    Token, TopicId, Totals, UnfinishedOffsets,
};

/// For each cursor, the start and the end of each range.
type Ranges = Vec<Vec<(Offset, Offset)>>;
type Unfinished = (u32, TopicId, u64, Ranges, Offset, u64);
type Span = (CursorRules, u64, Offset, Ranges);

fn by_cursor(ranges: Ranges) -> Vec<Offsets> {
    let offsets = |ranges: Vec<_>| ranges.into_iter().map(|(start, end)| start..end).collect();
    ranges.into_iter().map(offsets).collect()
}

fn unfinished(fields: Unfinished) -> UnfinishedOffsets {
    let (generation, topic_id, rules_hash, ranges, committed_ahead, version) = fields;
    UnfinishedOffsets {
        generation,
        topic_id,
        rules_hash,
        by_cursor: by_cursor(ranges),
        committed_ahead,
        version,
        read_end: None,
    }
}

pub(crate) fn metadata(
    fields: (String, u32, TopicId, [u8; 8], Offset, u64, Vec<Offsets>),
) -> CommitMetadata {
    let (queue, generation, topic_id, hash, committed_ahead, version, by_cursor) = fields;
    let hash = u64::from_le_bytes(hash);
    let rest = unfinished((generation, topic_id, hash, Vec::new(), committed_ahead, version));
    CommitMetadata::new(&queue, UnfinishedOffsets { by_cursor, ..rest })
}

pub(crate) fn cursors(fields: (u32, Token, TopicId, Vec<Span>, u64, Offset, u64)) -> Cursors {
    let (generation, epoch, topic_id, spans, passed_over, committed_ahead, version) = fields;
    let span = |(cursor_rules, hash, end, ranges): Span| RuleSpan {
        cursor_rules,
        hash,
        end,
        cursors: by_cursor(ranges),
    };
    Cursors {
        generation,
        epoch,
        topic_id,
        spans: spans.into_iter().map(span).collect(),
        passed_over,
        committed_ahead,
        version,
        read_end: None,
        restored: None,
    }
}

pub(crate) fn position(fields: (Partition, Token, Unfinished, bool, u64)) -> IngestPosition {
    let (partition, epoch, unstaged, more_coming, unknown_priorities) = fields;
    let unstaged = unfinished(unstaged);
    IngestPosition { partition, epoch, unstaged, more_coming, unknown_priorities }
}

type Message = Option<MessageDetails>;

/// The last field was the commit that at-most-once had confirmed. A new prioritizer asks anew.
pub(crate) fn progress(
    fields: (Partition, Unfinished, Message, u64, Message, Offset, Offset),
) -> Progress {
    let (partition, offsets, holder, held, first_held, newest_finished, _) = fields;
    Progress {
        partition,
        unfinished: unfinished(offsets),
        needs_checkpoint: false,
        holder,
        held,
        first_held,
        newest_finished,
        release_request: None,
    }
}

pub(crate) fn summary(fields: (Totals, u64, Option<Priority>, Vec<PriorityCounts>)) -> Summary {
    let (totals, batches, unread_priority, priorities) = fields;
    let version = totals.done.saturating_add(totals.dead);
    Summary { totals, version, batches, unread_priority, priorities }
}

/// It named a generation and a commit, and so answers no request of today's.
pub(crate) fn release((partition, _, _): (Partition, u32, Offset)) -> Release {
    Release { partition, request: Token(0) }
}

/// It has no id, since nobody waits for its reply.
pub(crate) fn command((partition, offset, action): (Partition, Offset, Action)) -> Command {
    Command { id: Token(0), selector: Selector::Message { partition, offset }, action }
}
