//! The committer's calls.

use std::time::Duration;

use offramp_core::{
    Cursors, IngestPosition, Order, Partition, Progress, Timestamp, TracePoint, UnsettledCall,
};
use offramp_protocol::{Code, Problem, Stored, instant};
use redis::Value;

use crate::script::{BEGIN_ROUND, CLOSE, OPEN, RECORD_CHECK};
use crate::{Error, Store, new_token};

/// How long `status` goes on showing something that happened once.
const NOTICE_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

/// A partition to open.
#[derive(Debug)]
pub struct PartitionOpening {
    pub partition: Partition,
    /// The generation that Redis had when this was decided, if it knew the partition.
    pub replaces: Option<u32>,
    pub cursors: Cursors,
    /// Redis has lost the partition's state, and with it the claims of calls that may be open.
    pub after_loss: bool,
}

/// How Redis stood when a round of the committer began.
#[derive(Clone, Debug)]
pub struct RoundStart {
    server: String,
    /// The whole queue is paused.
    pub paused: bool,
    /// When anything was last paused or resumed; zero if never.
    pub pauses_at: Timestamp,
}

impl Store {
    /// The progress of every open partition.
    pub async fn progress(&self) -> Result<Vec<Progress>, Error> {
        let all = self.scan(self.keys().progress()).await?;
        Ok(all.values().map(|progress| Progress::decode(progress)).collect::<Result<_, _>>()?)
    }

    /// Opens partitions, and says how many. Whatever was staged of them before is dropped.
    pub async fn open(&self, openings: &[PartitionOpening]) -> Result<usize, Error> {
        let mut call = OPEN.call();
        call.bytes(self.loss_event(openings.iter().any(|opening| opening.after_loss)));
        call.arg(openings.len());
        for PartitionOpening { partition, replaces, cursors, .. } in openings {
            let (epoch, unstaged) = (cursors.epoch, cursors.unstaged());
            call.arg(partition.to_string())
                .arg(replaces.map(|old| old.to_string()).unwrap_or_default());
            call.arg(cursors.generation).arg(epoch.to_string()).bytes(cursors.encode());
            call.bytes(Progress::opened(partition.clone(), unstaged.clone()).encode());
            let partition = partition.clone();
            call.bytes(
                IngestPosition {
                    partition,
                    epoch,
                    unstaged,
                    more_coming: true,
                    unknown_priorities: 0,
                }
                .encode(),
            );
        }
        let (opened,) = self.run(&call).await?;
        Ok(opened)
    }

    /// Removes the state of those partitions that have no batches left, and says how many.
    pub async fn close(&self, partitions: &[Partition]) -> Result<usize, Error> {
        let mut call = CLOSE.call();
        call.key(self.keys().confirmed()).arg(partitions.len());
        call.arg(Vec::from_iter(partitions.iter().map(Partition::to_string)));
        let (closed,) = self.run(&call).await?;
        Ok(closed)
    }

    /// To be read before anything else of a round.
    pub async fn begin_round(&self) -> Result<RoundStart, Error> {
        let (server, (paused, pauses_at)): (String, (Option<String>, Option<u64>)) =
            self.run(&BEGIN_ROUND.call()).await?;
        let pauses_at = Timestamp(pauses_at.unwrap_or(0));
        Ok(RoundStart { server, paused: paused.is_some(), pauses_at })
    }

    /// For each partition, the leader epoch of the last record that was staged, if that is known.
    pub async fn leader_epochs(&self, partitions: &[Partition]) -> Result<Vec<Option<i32>>, Error> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let mut command = redis::cmd("HMGET");
        command.arg(self.keys().cursors());
        command.arg(Vec::from_iter(partitions.iter().map(|partition| format!("l{partition}"))));
        self.0.connection.query(&command).await
    }

    /// Notes that Redis agrees with what Kafka said at `began`, or that Kafka cannot be asked.
    /// `halt` says whether workers must claim nothing, if that is known. `compared` is the start of a
    /// round that has compared every partition: nothing is claimed from a server without one.
    pub async fn mark_checked(
        &self,
        began: Timestamp,
        halt: Option<bool>,
        compared: Option<&RoundStart>,
    ) -> Result<(), Error> {
        let mut call = RECORD_CHECK.call();
        call.arg(began.0).arg(halt.map_or("", |halt| if halt { "1" } else { "0" }));
        call.arg(compared.map_or("", |start| &start.server)).bytes(self.loss_event(true));
        self.run::<Value>(&call).await.map(drop)
    }

    /// Has ordered messages wait for the calls that a loss of state may have left open.
    fn loss_event(&self, is_lost: bool) -> Vec<u8> {
        if !is_lost || self.0.queue.order == Order::None {
            return Vec::new();
        }
        UnsettledCall { id: new_token(), since: self.now(), of: None }.encode()
    }

    /// Takes the sampled messages that have finished since the last call.
    pub async fn take_traces(&self) -> Result<Vec<TracePoint>, Error> {
        let traces: Option<Vec<Vec<u8>>> = self
            .0
            .connection
            .query(redis::cmd("LPOP").arg(self.keys().traces()).arg(10_000))
            .await?;
        Ok(traces
            .iter()
            .flatten()
            .map(|traced| TracePoint::decode(traced))
            .collect::<Result<_, _>>()?)
    }

    /// Keeps something that happened once in `status` for a day.
    pub async fn notify(&self, notice: &Problem) -> Result<(), Error> {
        let field = notice_field(notice);
        let (key, mut commands) = (self.keys().notices(), redis::pipe());
        commands.cmd("HSET").arg(&key).arg(field).arg(notice.encode());
        commands.cmd("EXPIRE").arg(&key).arg(NOTICE_LIFE.as_secs());
        match self.0.connection.query_all::<Value>(&commands).await {
            // It is in the log, and no work may wait for room for it.
            Err(error) if error.is_full() => Ok(()),
            other => other.map(drop),
        }
    }

    /// Takes back the notice about a partition, once its cause is gone.
    pub async fn retract(&self, code: Code, partition: &Partition) -> Result<(), Error> {
        let field = notice_field(&Problem::new(code, self.now(), "", "").in_partition(partition));
        self.0.connection.query(redis::cmd("HDEL").arg(self.keys().notices()).arg(field)).await
    }

    pub(crate) async fn notices(&self) -> Result<Vec<Problem>, Error> {
        let all = self.scan(self.keys().notices()).await?;
        let mut notices =
            all.values().map(|notice| Problem::decode(notice)).collect::<Result<Vec<_>, _>>()?;
        let oldest =
            instant(Timestamp(self.now().0.saturating_sub(NOTICE_LIFE.as_millis() as u64)));
        notices.retain(|notice| notice.since > oldest);
        Ok(notices)
    }
}

fn notice_field(notice: &Problem) -> String {
    let (code, topic, partition) = notice.subject();
    let range = notice.until.and(notice.offset).unwrap_or(-1);

    format!("{code} {}/{}/{range}", topic.unwrap_or_default(), partition.unwrap_or(-1))
}
