//! One message: where it is, and acting on it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use offramp_core::{Action, Explanation, Index, Offset, Partition, Whereabouts};
use offramp_kafka::Bound;

use crate::{Admin, Error, describe};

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

/// Where a message is.
#[derive(Clone, Debug)]
pub struct Located {
    pub words: String,
    /// Only for one that is staged and unfinished.
    pub staged: Option<Explanation>,
    /// Its payload, to be read with `offramp_protocol::Record`.
    pub payload: Option<Vec<u8>>,
}

impl Admin {
    pub async fn locate(&self, address: &MessageAddress) -> Result<Located, Error> {
        let MessageAddress { partition, offset } = address.clone();
        self.identify_cluster().await;
        let (snapshot, _) = self.redis(self.store.snapshot().await)?;
        let Some(staged) = snapshot.partitions.iter().find(|staged| staged.partition == partition)
        else {
            let name = &self.queue.name;
            return Err(Error::Refused(format!(
                "the queue {name} has not opened {partition}; offramp status lists its partitions"
            )));
        };
        let (standing, claimed) = (staged.standing.clone(), snapshot.claimed.clone());
        let found =
            self.ask_scheduler(snapshot, move |scheduler| scheduler.explain(&partition, offset));
        let Some(message) = found.await else {
            let partitions = [address.partition.clone()];
            let ends = self.cluster.offsets(&partitions, Bound::End).await.unwrap_or_default();
            let is_past_end = ends.values().any(|&end| offset >= end);
            let words = match standing.left.iter().filter(|left| left.contains(offset)).count() {
                _ if is_past_end => "not in Kafka: the partition ends before that offset",
                0 => "finished, or before the queue's start",
                all if all == standing.left.len() => "not read from Kafka yet",
                _ => "finished, unless its priority has not been read that far yet",
            };
            return Ok(Located { words: words.to_owned(), staged: None, payload: None });
        };
        let payload = self.payloads(&[&message]).await?.pop().flatten();
        Ok(Located {
            words: describe(&message, claimed.contains(&message.message), self.store.now()),
            staged: Some(message),
            payload,
        })
    }

    /// Asks the prioritizer to run a parked message now, or to give one up. Says whether it has
    /// done so already; otherwise it will when it next runs.
    pub async fn act_on(&self, address: &MessageAddress, action: Action) -> Result<bool, Error> {
        let Located { words, staged, .. } = self.locate(address).await?;
        let refuse = |why: &str| Err(Error::Refused(format!("{address} {why}: {words}")));
        let is_stub = staged
            .as_ref()
            .is_some_and(|staged| staged.history.error.starts_with(Index::TOO_LARGE));
        match (action, staged.map(|staged| staged.whereabouts)) {
            (_, None) => return refuse("is not waiting in the queue"),
            (Action::Retry, Some(Whereabouts::Behind { .. })) => {
                return refuse("cannot overtake its key");
            }
            (Action::Retry, Some(Whereabouts::Dying(_))) => {
                return refuse("is given up; redrive its dead letter instead");
            }
            (Action::Retry, _) if is_stub => return refuse("can only be given up"),
            (Action::Retry, Some(Whereabouts::Paused)) => return refuse("cannot run now"),
            _ => {}
        }
        self.redis(self.store.command(&address.partition, address.offset, action).await)?;
        let has_prioritizer = self
            .redis(self.store.processes().await)?
            .iter()
            .any(|p| p.service == "prioritizer" && p.active);
        for _ in 0..if has_prioritizer { 20 } else { 0 } {
            if self.redis(self.store.vitals().await)?.inbox == 0 {
                break;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(has_prioritizer)
    }
}
