//! The inbox is the Redis stream through which ingestors, workers, the committer and operators send
//! events to the prioritizer. This module appends to it and reads it.

use std::time::Duration;

use offramp_core::{Command, CommandReply, Event, ParkedPage, ParkedQuery, Token};
use offramp_protocol::{InboxEvent, Stored, decode_event};
use redis::Value;
use tokio::time::{Instant, sleep};

use crate::connection::convert;
use crate::script::POST_EVENTS;
use crate::{Error, Store};

/// How many events one read takes. Each holds at most a few batches' worth of bookkeeping.
pub(crate) const PAGE_SIZE: usize = 256;
const REPLY_POLL: Duration = Duration::from_millis(5);

/// The stream id of an event in the inbox.
#[derive(Clone, Debug)]
pub struct InboxId(pub(crate) String);

/// A page of events, and the id of the last.
pub(crate) type EventPage = (Vec<Event>, Option<InboxId>);

impl Store {
    /// The oldest events. If there are none, waits up to `limit` for one.
    pub async fn await_events(&self, limit: Duration) -> Result<EventPage, Error> {
        self.read_inbox("0", Some(limit)).await
    }

    /// Appends events to the inbox. The prioritizer handles them after all that is there now.
    pub async fn post_events<E: InboxEvent>(&self, events: &[E]) -> Result<(), Error> {
        if events.is_empty() {
            return Ok(());
        }
        let mut call = POST_EVENTS.call();
        call.arg(E::KIND).arg(events.len());
        for event in events {
            call.bytes(event.encode());
        }
        self.run::<Value>(&call).await.map(drop)
    }

    /// Sends the prioritizer a command. Returns `None` if it has not replied within `timeout`, in
    /// which case the command stays in the inbox until a prioritizer handles it.
    pub async fn command(
        &self,
        command: &Command,
        timeout: Duration,
    ) -> Result<Option<CommandReply>, Error> {
        self.ask(command, command.id, timeout).await
    }

    /// Like [`Self::command`], for the messages that the committer must copy.
    pub async fn query_parked(
        &self,
        query: &ParkedQuery,
        timeout: Duration,
    ) -> Result<Option<ParkedPage>, Error> {
        self.ask(query, query.id, timeout).await
    }

    async fn ask<Reply: Stored>(
        &self,
        event: &impl InboxEvent,
        id: Token,
        timeout: Duration,
    ) -> Result<Option<Reply>, Error> {
        self.post_events(std::slice::from_ref(event)).await?;
        let deadline = Instant::now() + timeout;
        loop {
            let reply = self.pop(self.keys().reply(id)).await?;
            if reply.is_some() || Instant::now() >= deadline {
                return Ok(reply.as_deref().map(Reply::decode).transpose()?);
            }
            sleep(REPLY_POLL).await;
        }
    }

    pub(crate) async fn read_inbox(
        &self,
        after: &str,
        block: Option<Duration>,
    ) -> Result<EventPage, Error> {
        let mut command = redis::cmd("XREAD");
        command.arg("COUNT").arg(PAGE_SIZE);
        let connection = match block.filter(|limit| !limit.is_zero()) {
            Some(limit) => {
                command.arg("BLOCK").arg(limit.as_millis().max(1) as u64);
                &self.0.blocking
            }
            None => &self.0.connection,
        };
        command.arg("STREAMS").arg(self.keys().inbox()).arg(after);
        // The reply holds one stream, as [[name, entries]] or, under RESP3, as a map.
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
            page.0.push(decode_event(&fields)?);
            page.1 = Some(InboxId(id));
        }
        Ok(page)
    }
}
