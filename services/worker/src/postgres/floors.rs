//! Keeps each partition's floor at Kafka's confirmed commit, and stops a partition that was moved
//! below it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use offramp_config::Queue;
use offramp_core::{Partition, Scope, Timestamp};
use offramp_protocol::{Code, Confirmed, IdPrefix, Problem};
use offramp_store::{Store, Stores};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, error};

use super::fault::explain;
use super::pool::{Connection, Pool, begin};
use super::receipts::{Floor, Key};

const INTERVAL: Duration = Duration::from_secs(1);

/// A prune that is cut short is only larger the next time. `transaction_timeout` exists from
/// PostgreSQL 17 on.
const NO_TIME_LIMITS: &str = "SET LOCAL statement_timeout = 0; \
    SELECT set_config('transaction_timeout', '0', true) \
    WHERE current_setting('transaction_timeout', true) IS NOT NULL";

pub(super) struct Floors {
    queue: Arc<Queue>,
    store: Store,
    pool: Arc<Pool>,
    alarm: Arc<Notify>,
    /// The commits that the floors are known to have reached.
    reached: BTreeMap<Partition, Confirmed>,
    /// The commits that were found below their floors, and when.
    stopped: BTreeMap<Partition, (Confirmed, Timestamp)>,
}

/// The task that keeps the floors, until this is dropped.
pub(super) struct Keeper {
    alarm: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Keeper {
    /// For a message of a generation that its floor does not know.
    pub fn wake(&self) {
        self.alarm.notify_one();
    }
}

impl Floors {
    pub fn new(
        stores: &Stores,
        queue: Arc<Queue>,
        pool: Arc<Pool>,
    ) -> Result<Self, offramp_config::Error> {
        Ok(Self {
            store: stores.open(&queue)?,
            queue,
            pool,
            alarm: Arc::default(),
            reached: BTreeMap::new(),
            stopped: BTreeMap::new(),
        })
    }

    pub fn spawn(self) -> Keeper {
        let alarm = self.alarm.clone();
        Keeper { alarm, _task: AbortOnDropHandle::new(tokio::spawn(self.keep().in_current_span())) }
    }

    async fn keep(mut self) {
        loop {
            // The link reports a Redis that is down, and the pool a database.
            let _ = self.round().await;
            if timeout(INTERVAL, self.alarm.notified()).await.is_ok() {
                self.reached.clear();
            }
        }
    }

    async fn round(&mut self) -> Option<()> {
        let mut commits = self.store.confirmed().await.ok()?;
        commits.retain(|partition, commit| self.reached.get(partition) != Some(commit));
        if commits.is_empty() {
            return None;
        }
        let mut loan = self.pool.borrow().await.ok()?;
        let raised = self.raise(&mut loan.connection, &commits).await;
        let floors = self.pool.health.observe(raised.map_err(|error| explain(&error)))?;
        self.pool.give_back(loan);
        for ((partition, commit), floor) in commits.into_iter().zip(floors) {
            // An older generation is only an old Redis, which the committer is about to correct.
            let is_replay = |floor: &Floor| {
                floor.offset > commit.position && floor.generation < i64::from(commit.generation)
            };
            if let Some(floor) = floor.filter(is_replay) {
                self.stop(partition, commit, floor).await.ok()?;
                continue;
            }
            let was_reached = self.reached.get(&partition).map(|known| known.generation);
            if self.stopped.remove(&partition).is_some() || was_reached != Some(commit.generation) {
                self.store.retract(Code::BelowFloor, &partition).await.ok()?;
            }
            self.reached.insert(partition, commit);
        }
        Some(())
    }

    async fn raise(
        &self,
        connection: &mut Connection,
        commits: &BTreeMap<Partition, Confirmed>,
    ) -> Result<Vec<Option<Floor>>, tokio_postgres::Error> {
        let receipts = self.pool.setup.tables.as_ref().expect("delivery is exactly-once");
        let transaction = begin(&mut connection.client).await?;
        transaction.batch_execute(&format!("{}; {NO_TIME_LIMITS}", self.pool.settings)).await?;
        let sources: Vec<_> =
            commits.iter().map(|(partition, commit)| self.source(partition, commit)).collect();
        let mut raising = Vec::new();
        for ((partition, commit), source) in commits.iter().zip(&sources) {
            raising.push(receipts.raise(
                &transaction,
                source,
                (&self.queue.group, partition),
                *commit,
            ));
        }
        let floors = try_join_all(raising).await?;
        transaction.commit().await?;
        Ok(floors)
    }

    /// No message of the partition takes effect meanwhile; the pause only ends their coming back.
    async fn stop(
        &mut self,
        partition: Partition,
        commit: Confirmed,
        floor: Floor,
    ) -> Result<(), offramp_store::Error> {
        let (queue, Partition { topic, number }) = (&self.queue.name, &partition);
        let (position, floor) = (commit.position, floor.offset);
        let message = format!(
            "{partition} is stopped: its offset was moved to {position}, but everything below \
             {floor} has had its effect, and exactly-once cannot run it again"
        );
        let target = format!("{queue} --topic {topic} --partition {number}");
        let remedy = format!(
            "run `offramp seek {target} --to-offset {floor}` and `offramp resume {target}`; to \
             repeat the effects instead, delete the receipts and the floor whose source is '{}', \
             and resume",
            self.source(&partition, &commit)
        );
        let since = match self.stopped.get(&partition) {
            Some(&(known, since)) if known == commit => since,
            _ => {
                error!("{message}; {remedy}");
                self.store.now()
            }
        };
        self.stopped.insert(partition.clone(), (commit, since));
        let problem = Problem::new(Code::BelowFloor, since, message, remedy);
        self.store.notify(&problem.at(&partition, position)).await?;
        let scope = Scope { topic: Some(topic.to_string()), partition: Some(*number) };
        if !self.store.pauses().await?.scopes.contains(&scope) {
            self.store.pause(&scope, true).await?;
        }
        Ok(())
    }

    fn source(&self, partition: &Partition, commit: &Confirmed) -> String {
        Key::of(&IdPrefix::new(&self.queue.group, partition, commit.topic_id).id(0, 0)).source
    }
}
