//! What the scheduler adds to the trace of a sampled message.

use super::message_table::{MessageHandle, MessageTable};
use crate::{Timestamp, TracePoint, WaitSpan};

/// `None` if the message is not sampled.
#[inline]
pub(super) fn point(
    table: &MessageTable,
    message: MessageHandle,
    at: Timestamp,
) -> Option<TracePoint> {
    let index = &table.batch(message.batch).index;
    let (context, offset) = (*index.traces.get(&message.ordinal)?, table.entry(message).offset);
    Some(TracePoint { context, partition: index.partition.clone(), offset, at })
}

/// The wait of a sampled message, from its staging or its last failure until a call began.
pub(super) fn wait(
    table: &MessageTable,
    message: MessageHandle,
    until: Timestamp,
) -> Option<WaitSpan> {
    let history = table.history(message);
    let since = history.failed_at.max(table.batch(message.batch).index.staged_at).min(until);
    let (attempt, priority) = (history.attempts.saturating_add(1), table.get(message).priority);
    Some(WaitSpan { began: point(table, message, since)?, until, attempt, priority })
}
