//! The committer's calls.

use std::time::Duration;

use offramp_core::{Cursors, Partition, Progress, Staged, Timestamp, Traced};
use offramp_protocol::{Code, Problem, Stored, instant};
use redis::Value;

use crate::script::{CHECKED, OPEN};
use crate::{Error, Store};

/// How long `status` goes on showing something that happened once.
const NOTICE_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

/// A partition to open.
#[derive(Debug)]
pub struct Opening {
    pub partition: Partition,
    /// The generation that Redis had when this was decided, if it knew the partition.
    pub replaces: Option<u32>,
    pub cursors: Cursors,
}

impl Store {
    /// The progress of every open partition.
    pub async fn progress(&self) -> Result<Vec<Progress>, Error> {
        let all = self.scan(self.keys().progress()).await?;
        Ok(all.values().map(|progress| Progress::decode(progress)).collect::<Result<_, _>>()?)
    }

    /// Opens partitions, and says how many. Whatever was staged of them before is dropped.
    pub async fn open(&self, openings: &[Opening]) -> Result<usize, Error> {
        let mut call = OPEN.call();
        call.arg(openings.len());
        for Opening { partition, replaces, cursors } in openings {
            let (opening, standing) = (cursors.opening, cursors.standing());
            call.arg(partition.to_string())
                .arg(replaces.map(|old| old.to_string()).unwrap_or_default());
            call.arg(cursors.generation).arg(opening.to_string()).bytes(cursors.encode());
            call.bytes(Progress::opened(partition.clone(), standing.clone()).encode());
            let partition = partition.clone();
            call.bytes(
                Staged { partition, opening, standing, more_coming: true, unknown_priorities: 0 }
                    .encode(),
            );
        }
        let (opened,) = self.run(&call).await?;
        Ok(opened)
    }

    /// The group and cluster that the state belongs to, if they are not `origin`. Where none is
    /// recorded, or with `adopt`, it becomes `origin`'s.
    pub async fn other_origin(&self, origin: &str, adopt: bool) -> Result<Option<String>, Error> {
        let recorded: Option<String> =
            self.0.connection.query(redis::cmd("GET").arg(self.keys().origin())).await?;
        if recorded.as_deref() != Some(origin) && (adopt || recorded.is_none()) {
            // A full Redis may refuse this, and must not hold up the commit. The next round tries again.
            let _ = self
                .0
                .connection
                .query::<Value>(redis::cmd("SET").arg(self.keys().origin()).arg(origin))
                .await;
            return Ok(None);
        }
        Ok(recorded.filter(|recorded| recorded != origin))
    }

    /// Lets the state belong to whatever group and cluster the next committer has.
    pub async fn forget_origin(&self) -> Result<(), Error> {
        self.0
            .connection
            .query::<Value>(redis::cmd("DEL").arg(self.keys().origin()))
            .await
            .map(drop)
    }

    /// Notes that Redis agrees with what Kafka said at `began`, or that Kafka cannot be asked.
    /// `halt` says whether workers must claim nothing, if that is known.
    pub async fn mark_checked(&self, began: Timestamp, halt: Option<bool>) -> Result<(), Error> {
        self.run::<Value>(
            CHECKED.call().arg(began.0).arg(halt.map_or("", |halt| if halt { "1" } else { "0" })),
        )
        .await
        .map(drop)
    }

    /// Takes the sampled messages that have finished since the last call.
    pub async fn take_traces(&self) -> Result<Vec<Traced>, Error> {
        let traces: Option<Vec<Vec<u8>>> = self
            .0
            .connection
            .query(redis::cmd("LPOP").arg(self.keys().traces()).arg(10_000))
            .await?;
        Ok(traces
            .iter()
            .flatten()
            .map(|traced| Traced::decode(traced))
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
