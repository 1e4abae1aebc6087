//! The events in the prioritizer's inbox. Each is an entry of a Redis stream, whose first field is
//! named after the kind of the event and holds its value.
//!
//! | Kind | Value | Further fields | Written by |
//! |---|---|---|---|
//! | `staged` | [`IngestPosition`] | `index` for each new batch | ingestor, committer |
//! | `report` | [`Report`] | | worker, committer |
//! | `unsettled`, `settled` | [`UnsettledCall`], [`SettledCall`] | | worker, committer, prioritizer |
//! | `committed` | [`CommittedOffset`] | | committer |
//! | `command` | [`Command`] | | operator |
//! | `pauses` | Empty | All fields of the hash `pauses` | `pause.lua` |
//! | `revoked` | The claim | `reported`: a bit for each of its entries | `expire_leases.lua` |
//! | `recalled` | The run | | `decide.lua` |
//! | `hungry` | Empty | | `exchange.lua` |

use std::time::Duration;

use offramp_core::{
    Action, BatchId, BatchIndex, CalledMessage, Command, CommandReply, CommittedOffset, Event,
    IngestPosition, MessageRef, Offset, Outcome, Partition, Refusal, Report, Run, Selector,
    SettledCall, Timestamp, Token, UnfinishedOffsets, UnsettledCall,
};

use crate::layout::{HasLayout, enum_layout, struct_layout};
use crate::stored::{Format, stored_as_postcard};
use crate::{Error, Stored, decode_claim, decode_pauses};

/// A value that a service can post to the inbox as an event.
pub trait InboxEvent: Stored {
    const KIND: &str;
}

macro_rules! kinds {
    ($($type:ty: $kind:literal),*) => {$(
        impl InboxEvent for $type {
            const KIND: &str = $kind;
        }
    )*};
}

kinds!(
    IngestPosition: "staged",
    Report: "report",
    UnsettledCall: "unsettled",
    SettledCall: "settled",
    CommittedOffset: "committed",
    Command: "command"
);

/// Reads an entry of the inbox from its fields.
pub fn decode_event(fields: &[(String, Vec<u8>)]) -> Result<Event, Error> {
    const DAMAGED: Error = Error::Damaged { what: "event" };
    let ((kind, value), rest) = fields.split_first().ok_or(DAMAGED)?;
    Ok(match (kind.as_str(), rest) {
        (IngestPosition::KIND, indexes) => {
            let indexes = indexes.iter().map(|(_, index)| BatchIndex::decode(index));
            Event::Staged(Stored::decode(value)?, indexes.collect::<Result<_, _>>()?)
        }
        (Report::KIND, []) => Event::Reported(Stored::decode(value)?),
        (UnsettledCall::KIND, []) => Event::Unsettled(Stored::decode(value)?),
        (SettledCall::KIND, []) => Event::Settled(Stored::decode(value)?),
        (CommittedOffset::KIND, []) => Event::Committed(Stored::decode(value)?),
        (Command::KIND, []) => Event::Command(Stored::decode(value)?),
        ("pauses", fields) => Event::PausesChanged(decode_pauses(fields)?),
        ("revoked", [(_, reported)]) => Event::Revoked(decode_claim(value, reported)?),
        ("recalled", []) => Event::Recalled(Run::decode(value)?),
        ("hungry", []) => Event::WorkersIdle,
        _ => return Err(DAMAGED),
    })
}

stored_as_postcard!(IngestPosition, "staging event", version 1);
struct_layout!(IngestPosition as IngestPositionV1 {
    partition: Partition,
    epoch: Token,
    unstaged: UnfinishedOffsets,
    more_coming: bool,
    unknown_priorities: u64,
});

stored_as_postcard!(Report, "report", version 1);
struct_layout!(Report as ReportV1 {
    batches: Vec<BatchId>,
    done: Vec<(u32, u16)>,
    others: Vec<(MessageRef, Outcome)>,
    letters: bool,
    starts: Vec<(MessageRef, Timestamp)>,
    handled: u64,
    busy: Duration,
});
enum_layout!(Outcome as OutcomeV1 {
    Done,
    Retry { after: Option<Duration>, error: String },
    Busy { after: Option<Duration>, error: String },
    Reject { error: String },
    Returned,
    Cancelled,
    Missing { revision: u8 },
    Unreached { error: String },
});

stored_as_postcard!(UnsettledCall, "unsettled call", version 1);
struct_layout!(UnsettledCall as UnsettledCallV1 {
    id: Token,
    since: Timestamp,
    of: Option<CalledMessage>,
});
struct_layout!(CalledMessage as CalledMessageV1 {
    message: MessageRef,
    partition: Partition,
    offset: Offset,
    key: u64,
});

stored_as_postcard!(SettledCall, "settled call", version 1);
struct_layout!(SettledCall as SettledCallV1 { id: Token, succeeded: bool });

stored_as_postcard!(CommittedOffset, "commit event", version 1);
struct_layout!(CommittedOffset as CommittedOffsetV1 {
    partition: Partition,
    generation: u32,
    offset: Offset,
});

const COMMAND: Format = Format { what: "command", version: 2 };
struct_layout!(Command as CommandV2 { id: Token, selector: Selector, action: Action });
enum_layout!(Selector as SelectorV2 { Message { partition: Partition, offset: Offset } });
enum_layout!(Action as ActionV1 { Retry, DeadLetter });

impl Stored for Command {
    fn encode(&self) -> Vec<u8> {
        COMMAND.encode_postcard(&self.to_layout())
    }

    fn decode(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.first() != Some(&1) {
            return COMMAND.decode_postcard(bytes).map(Self::from_layout);
        }
        // Version 1 names one message, and has no id since nobody waits for its reply.
        let layout = Format { version: 1, ..COMMAND }.decode_postcard(bytes)?;
        let (partition, offset, action) = HasLayout::from_layout(layout);
        Ok(Self { id: Token(0), selector: Selector::Message { partition, offset }, action })
    }
}

stored_as_postcard!(CommandReply, "reply to a command", version 1);
enum_layout!(Refusal as RefusalV1 { NotStaged, BehindItsKey, GivenUp, TooLarge, Paused });
