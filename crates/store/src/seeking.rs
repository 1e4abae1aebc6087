//! Carries seek requests from operators to the active committer, and its answers back. Only the
//! committer moves offsets, so that none of its commits can overwrite a seek.

use std::time::Duration;

use offramp_core::Scope;
use offramp_protocol::{SeekAnswer, SeekRequest, SeekTarget, Stored};
use redis::Value;
use tokio::time::{Instant, sleep};

use crate::script::PUSH_EXPIRING;
use crate::{Error, Store, new_token};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a committer that has taken a request gets to answer it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

impl Store {
    /// Asks the active committer to seek, and waits for its answer. If no committer takes the
    /// request within `timeout`, it is withdrawn. A request is carried out at most once.
    pub async fn request_seek(
        &self,
        scope: &Scope,
        target: SeekTarget,
        timeout: Duration,
    ) -> Result<SeekAnswer, Error> {
        // This also brings Redis's time, in which the request expires.
        self.upgrade_if_stopped().await?;
        let (id, expires) = (new_token(), self.now() + timeout);
        let request = SeekRequest { id, scope: scope.clone(), target, expires }.encode();
        self.push_expiring(self.keys().seeks(), request.clone(), timeout + ANSWER_TIMEOUT).await?;
        self.request_commit().await?;
        let failed = |why: &str| Ok(SeekAnswer::Failed(why.to_owned()));
        let (began, mut taken) = (Instant::now(), false);
        while began.elapsed() < timeout + ANSWER_TIMEOUT {
            if let Some(answer) = self.pop(self.keys().seek_answer(id)).await? {
                return Ok(SeekAnswer::decode(&answer)?);
            }
            if !taken && began.elapsed() >= timeout {
                let mut withdraw = redis::cmd("LREM");
                withdraw.arg(self.keys().seeks()).arg(0).arg(&request);
                if self.0.connection.query::<u64>(&withdraw).await? > 0 {
                    return failed("no committer took the seek, so nothing has moved; start one");
                }
                taken = true;
            }
            sleep(POLL_INTERVAL).await;
        }
        failed("the committer did not answer; offramp status shows whether the offsets have moved")
    }

    /// Wakes an idle committer, so that it compares Redis with Kafka and commits.
    pub async fn request_commit(&self) -> Result<(), Error> {
        self.push_expiring(self.keys().wake_commits(), vec![b'1'], self.0.queue.lease).await
    }

    /// Takes the oldest request off the list.
    pub async fn take_seek(&self) -> Result<Option<SeekRequest>, Error> {
        let request = self.pop(self.keys().seeks()).await?;
        Ok(request.as_deref().map(SeekRequest::decode).transpose()?)
    }

    pub async fn answer_seek(
        &self,
        request: &SeekRequest,
        answer: &SeekAnswer,
    ) -> Result<(), Error> {
        self.push_expiring(self.keys().seek_answer(request.id), answer.encode(), 2 * ANSWER_TIMEOUT)
            .await
    }

    async fn push_expiring(
        &self,
        list: String,
        value: Vec<u8>,
        life: Duration,
    ) -> Result<(), Error> {
        let life = u64::try_from(life.as_millis()).unwrap_or(u64::MAX);
        self.run::<Value>(PUSH_EXPIRING.call().key(list).bytes(value).arg(life)).await.map(drop)
    }

    pub(crate) async fn pop(&self, list: String) -> Result<Option<Vec<u8>>, Error> {
        self.0.connection.query(redis::cmd("LPOP").arg(list)).await
    }
}
