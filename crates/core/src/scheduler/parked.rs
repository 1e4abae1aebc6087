//! Lists the messages that may still be waiting when retention deletes their records.

use std::time::Duration;

use super::message_state::MessageState;
use super::message_table::{BatchHandle, MessageTable};
use crate::{ParkedMessage, ParkedPage, ParkedQuery, Timestamp};

/// A page ends with the batch that takes it to this many messages.
const PAGE_MESSAGES: usize = 4096;

/// Messages that could run are listed only if their partition has finished none for this long, as
/// in a paused queue. Otherwise working through an old backlog would copy all of it.
const STALLED_AFTER: Duration = Duration::from_secs(5);

pub(super) fn page(table: &MessageTable, query: &ParkedQuery, now: Timestamp) -> ParkedPage {
    let mut page = ParkedPage::default();
    let partition = table.partitions.find(&query.partition).filter(|&partition| {
        table.partitions[partition].position.unstaged.generation == query.generation
    });
    let Some(partition) = partition else { return page };
    let is_stalled = now.since(table.partitions[partition].last_finish) >= STALLED_AFTER;
    for handle in table.batches_of(partition) {
        let batch = table.batch(handle);
        if query.offsets.next_from(batch.first_offset).is_none_or(|at| at > batch.last_offset()) {
            continue;
        }
        if page.messages.len() >= PAGE_MESSAGES {
            page.next = Some(batch.first_offset);
            break;
        }
        add_messages(table, handle, query, is_stalled, &mut page);
    }
    page
}

fn add_messages(
    table: &MessageTable,
    handle: BatchHandle,
    query: &ParkedQuery,
    is_stalled: bool,
    page: &mut ParkedPage,
) {
    let batch = table.batch(handle);
    // The ordinal and the offset after those of the last unfinished message.
    let mut next = None;
    for (entry, tracked) in batch.index.entries.iter().zip(&batch.messages) {
        if tracked.state == MessageState::Finished {
            continue;
        }
        let after_last = next.replace((entry.ordinal + 1, entry.offset + 1));
        let waits = is_stalled
            || entry.offset < query.log_start
            || tracked.state.is_parked()
            || batch.retry_states.contains_key(&entry.ordinal);
        if waits && query.offsets.contains(entry.offset) {
            let after_last = after_last.filter(|(ordinal, _)| *ordinal == entry.ordinal);
            let message = ParkedMessage {
                offset: entry.offset,
                covers_from: after_last.map_or(entry.offset, |(_, offset)| offset),
                key: entry.key,
                due: entry.due,
                level: batch.index.levels[entry.priority.index()].clone(),
                invalid: batch.index.invalid.get(&entry.ordinal).cloned(),
            };
            page.messages.push((message, (batch.index.id, tracked.start, tracked.bytes)));
        }
    }
}
