//! The inbox, through which everyone speaks to the prioritizer.

use std::time::Duration;

use offramp_core::{
    Action, Event, Index, Offset, Partition, Report, Run, Staged, Token, UnsettledCall,
};
use offramp_protocol::Stored;
use redis::Value;

use crate::connection::convert;
use crate::script::TELL;
use crate::session::unreported;
use crate::{Error, Store};

/// How many events one read takes. Each holds at most a few batches' worth of bookkeeping.
pub(crate) const PAGE: usize = 256;

/// The place of an event in the inbox.
#[derive(Clone, Debug)]
pub struct InboxId(pub(crate) String);

/// A page of events, and the id of the last.
pub(crate) type Page = (Vec<Event>, Option<InboxId>);

impl Store {
    /// The oldest events. If there are none, waits up to `limit` for one.
    pub async fn await_events(&self, limit: Duration) -> Result<Page, Error> {
        self.read_inbox("0", Some(limit)).await
    }

    /// Asks the prioritizer to act on one message.
    pub async fn command(
        &self,
        partition: &Partition,
        offset: Offset,
        action: Action,
    ) -> Result<(), Error> {
        self.tell("command", &[(partition.clone(), offset, action)]).await
    }

    /// Under at-most-once, tells the prioritizer each partition's generation and confirmed commit.
    pub async fn release(&self, commits: &[(Partition, u32, Offset)]) -> Result<(), Error> {
        self.tell("committed", commits).await
    }

    /// Tells the prioritizer that these calls have ended. It hears of that only after everything
    /// that is in the inbox now.
    pub async fn settle(&self, ids: &[Token]) -> Result<(), Error> {
        self.tell("settled", &Vec::from_iter(ids.iter().map(|id| (*id, false)))).await
    }

    async fn tell(&self, kind: &str, events: &[impl Stored]) -> Result<(), Error> {
        if events.is_empty() {
            return Ok(());
        }
        let mut call = TELL.call();
        call.arg(kind).arg(events.len());
        for event in events {
            call.bytes(event.encode());
        }
        self.run::<Value>(&call).await.map(drop)
    }

    pub(crate) async fn read_inbox(
        &self,
        after: &str,
        block: Option<Duration>,
    ) -> Result<Page, Error> {
        let mut command = redis::cmd("XREAD");
        command.arg("COUNT").arg(PAGE);
        let connection = match block.filter(|limit| !limit.is_zero()) {
            Some(limit) => {
                command.arg("BLOCK").arg(limit.as_millis().max(1) as u64);
                &self.0.blocking
            }
            None => &self.0.connection,
        };
        command.arg("STREAMS").arg(self.keys().inbox()).arg(after);
        // One stream, as [[name, entries]] or, under RESP3, as a map.
        let entries = match connection.query_waiting(&command, block.unwrap_or_default()).await? {
            Value::Array(streams) => {
                streams.into_iter().find_map(|s| s.into_sequence().ok()?.pop())
            }
            Value::Map(streams) => streams.into_iter().next().map(|(_, entries)| entries),
            _ => None,
        };
        let mut page = (Vec::new(), None);
        for entry in entries.and_then(|entries| entries.into_sequence().ok()).unwrap_or_default() {
            let (id, fields): (String, Vec<(String, Vec<u8>)>) = convert(entry)?;
            page.0.push(read_event(&fields)?);
            page.1 = Some(InboxId(id));
        }
        Ok(page)
    }
}

fn read_event(fields: &[(String, Vec<u8>)]) -> Result<Event, Error> {
    let ((kind, value), rest) = fields.split_first().ok_or(Error::damaged("event"))?;
    Ok(match (kind.as_str(), rest) {
        ("staged", indexes) => {
            let indexes = indexes.iter().map(|(_, index)| Index::decode(index));
            Event::Staged(Staged::decode(value)?, indexes.collect::<Result<_, _>>()?)
        }
        ("report", []) => Event::Reported(Report::decode(value)?),
        ("revoked", [(_, reported)]) => Event::Revoked(unreported(Run::decode(value)?, reported)),
        ("recalled", []) => Event::Recalled(Run::decode(value)?),
        ("unsettled", []) => Event::Unsettled(UnsettledCall::decode(value)?),
        ("settled", []) => {
            let (id, done) = Stored::decode(value)?;
            Event::Settled { id, done }
        }
        ("hungry", []) => Event::Hungry,
        ("committed", []) => {
            let (partition, generation, offset) = Stored::decode(value)?;
            Event::Committed { partition, generation, offset }
        }
        ("command", []) => {
            let (partition, offset, action) = Stored::decode(value)?;
            Event::Command { partition, offset, action }
        }
        _ => return Err(Error::damaged("event")),
    })
}
