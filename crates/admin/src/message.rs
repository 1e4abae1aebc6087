//! Finds out the state of a single message, and retries or dead-letters it on request.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use offramp_core::{Action, Command, MessageDetails, Offset, Partition, Refusal, Selector};
use offramp_kafka::{Bound, PayloadScan};
use offramp_store::new_token;
use tokio::time::timeout;

use crate::{Admin, Describer, Error};

/// How long a running prioritizer gets to answer a command, and Kafka to give one record.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// `topic/partition/offset`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MessageAddress {
    pub partition: Partition,
    pub offset: Offset,
}

impl FromStr for MessageAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (partition, offset) = text.trim().rsplit_once('/')?;
            let address =
                Self { partition: Partition::parse(partition)?, offset: offset.parse().ok()? };
            (address.partition.number >= 0 && address.offset >= 0).then_some(address)
        };
        parse().ok_or("write TOPIC/PARTITION/OFFSET, such as emails/0/42")
    }
}

impl fmt::Display for MessageAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.partition, self.offset)
    }
}

/// The state of a message. `words` describes it for an operator.
#[derive(Clone, Debug)]
pub struct MessageLocation {
    pub words: String,
    /// Only for one that has been read and is unfinished.
    pub details: Option<MessageDetails>,
    /// Its payload, to be read with `offramp_protocol::Record`.
    pub payload: Option<Vec<u8>>,
}

impl Admin {
    pub async fn locate(&self, address: &MessageAddress) -> Result<MessageLocation, Error> {
        let MessageAddress { partition, offset } = address.clone();
        self.identify_cluster().await;
        let (snapshot, page) = self.snapshot_for(address).await?;
        let Some(staged) = snapshot.partitions.iter().find(|staged| staged.partition == partition)
        else {
            let name = &self.queue.name;
            return Err(Error::Refused(format!(
                "the queue {name} has not opened {partition}; offramp status lists its partitions"
            )));
        };
        let mut restored = snapshot.restored.iter().filter(|(of, _)| *of == partition);
        let is_unread = staged.unread.contains(offset)
            && restored.all(|(_, state)| state.unfinished.contains(offset));
        let (claimed, pauses) = (snapshot.claimed.clone(), snapshot.pauses.clone());
        let found =
            self.ask_scheduler((snapshot, page), move |view| view.details(&partition, offset));
        let Some(message) = found.await else {
            let partitions = [address.partition.clone()];
            let ends = self.cluster.offsets(&partitions, Bound::End).await.unwrap_or_default();
            let is_past_end = ends.values().any(|&end| offset >= end);
            let words = match is_unread {
                _ if is_past_end => "not in Kafka: the partition ends before that offset",
                true => "not read from Kafka yet",
                false if self.queue.filter.is_some() || self.queue.coalesces => {
                    "finished, skipped, or before the queue's start"
                }
                false => "finished, or before the queue's start",
            };
            return Ok(MessageLocation { words: words.to_owned(), details: None, payload: None });
        };
        let payload = match message.staged {
            Some(staged) => self.payloads(&[staged]).await?.pop().flatten(),
            None => self.payload_in_kafka(address).await,
        };
        let describer = Describer { queue: &self.queue, pauses: &pauses, now: self.store.now() };
        let is_claimed = message.is_in(|of| claimed.contains(of));
        Ok(MessageLocation {
            words: describer.describe(&address.partition, &message, is_claimed),
            details: Some(message),
            payload,
        })
    }

    /// `None` if Kafka does not give it at once. The message's state is worth showing without it.
    async fn payload_in_kafka(&self, address: &MessageAddress) -> Option<Vec<u8>> {
        let (group, offsets) = (&self.queue.ingest_group, vec![address.offset]);
        let mut scan = PayloadScan::new(&self.kafka, group, &address.partition, offsets).ok()?;
        timeout(REPLY_TIMEOUT, scan.read(1)).await.ok()?.ok()?.into_values().next()
    }

    /// Asks the prioritizer to run a parked message now, or to give one up. Returns true if it has
    /// done so, and false if the command waits for a prioritizer to run.
    pub async fn act_on(&self, address: &MessageAddress, action: Action) -> Result<bool, Error> {
        let MessageAddress { partition, offset } = address.clone();
        let command =
            Command { id: new_token(), selector: Selector::Message { partition, offset }, action };
        self.identify_cluster().await;
        self.redis(self.store.upgrade_if_stopped().await)?;
        let processes = self.redis(self.store.processes().await)?;
        let reply = if processes.iter().any(|of| of.service == "prioritizer" && of.active) {
            self.redis(self.store.command(&command, REPLY_TIMEOUT).await)?
        } else {
            // With no prioritizer running, the command is queued and nobody would see a later
            // refusal. So it is first checked here, by the prioritizer's own rules.
            let (snapshot, selector) =
                (self.snapshot_for(address).await?, command.selector.clone());
            match self.ask_scheduler(snapshot, move |view| view.refusal(&selector, action)).await {
                Some(refusal) => Some(Err(refusal)),
                None => self.redis(self.store.command(&command, Duration::ZERO).await)?,
            }
        };
        let why = match reply {
            None | Some(Ok(())) => return Ok(reply.is_some()),
            Some(Err(Refusal::NotStaged)) => "is not waiting in the queue",
            Some(Err(Refusal::BehindItsKey)) => "cannot overtake its key",
            Some(Err(Refusal::GivenUp)) => "is given up; redrive its dead letter instead",
            Some(Err(Refusal::TooLarge)) => "can only be given up",
            Some(Err(Refusal::Paused)) => "cannot run now",
        };
        Err(Error::Refused(format!("{address} {why}: {}", self.locate(address).await?.words)))
    }
}
