//! The ingestor's loop: read what has arrived, stage it in one call, and wait for more or for room.

mod problems;
mod reading;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use offramp_config::Queue;
use offramp_core::{Budget, CursorRules, Partition};
use offramp_kafka::Cluster;
use offramp_protocol::RecordWriter;
use offramp_runtime::{Context, Dependency, Service, Tracer};
use offramp_store::{Presence, RoomSignal, StageRequest, Store};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use self::problems::ReadProblems;
use crate::ingest::PartitionIngest;
use crate::metrics::Metrics;
use crate::readers::Readers;
use crate::share::Share;

/// What the calls of all the queues of one process stage at once.
const PROCESS_CALL_BYTES: u64 = 32 << 20;
/// What one call stages at least, when Redis is short of memory.
const SMALLEST_CALL_BYTES: u64 = 8 << 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Ingestor<'a> {
    cx: &'a Context,
    queue: &'a Arc<Queue>,
    store: &'a Store,
    cluster: &'a Cluster,
    presence: &'a Presence,
    redis: Dependency,
    tracer: Tracer,
    metrics: Metrics<'a>,
    cursor_rules: CursorRules,
    share: watch::Receiver<Share>,
    ingests: HashMap<Partition, PartitionIngest>,
    /// Ours, but their cursors are not loaded.
    unopened: BTreeSet<Partition>,
    /// Those whose cursors have changed since their readers were placed.
    touched: HashSet<Partition>,
    /// Those with a reader that waits for room to start.
    waiting: HashSet<Partition>,
    readers: Readers,
    writer: RecordWriter,
    /// Unknown until Redis has answered once.
    budget: Option<(Budget, RoomSignal)>,
    /// A blocking read cannot be called off, so it is kept until it returns.
    awaiting_room: Option<AbortOnDropHandle<bool>>,
    call_bytes: u64,
    full_pause: Duration,
    problems: ReadProblems,
    /// When every token is next checked, if there is anything to wait for, and if not.
    busy_check: Instant,
    idle_check: Instant,
    /// The last call only checked tokens.
    is_dormant: bool,
}

impl<'a> Ingestor<'a> {
    pub fn new(
        cx: &'a Context,
        queue: &'a Arc<Queue>,
        store: &'a Store,
        cluster: &'a Cluster,
        presence: &'a Presence,
        share: watch::Receiver<Share>,
    ) -> Self {
        Self {
            cx,
            queue,
            store,
            cluster,
            presence,
            redis: cx.health.watch(store.name()),
            tracer: cx.tracing.tracer(Service::Ingestor),
            metrics: Metrics::new(cx, queue),
            cursor_rules: queue.cursor_rules(),
            share,
            ingests: HashMap::default(),
            unopened: BTreeSet::new(),
            touched: HashSet::default(),
            waiting: HashSet::default(),
            readers: Readers::new(cx, &queue.ingest_group),
            writer: RecordWriter::default(),
            budget: None,
            awaiting_room: None,
            call_bytes: largest_call_bytes(cx),
            full_pause: Dependency::RETRY_PAUSE,
            problems: ReadProblems::default(),
            busy_check: Instant::now(),
            idle_check: Instant::now(),
            is_dormant: false,
        }
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        // Something has happened in Redis that this ingestor has not looked at.
        let mut news = true;
        while !self.cx.stop.is_cancelled() {
            let check = Instant::now() >= self.next_check();
            if check {
                self.busy_check = Instant::now() + self.store.heartbeat();
                self.idle_check = Instant::now() + self.store.idle_interval();
                self.touched.extend(self.ingests.keys().cloned());
            }
            if self.take_share()? || news || check {
                self.open().await;
            }
            self.place_readers()?;
            let more = self.read()?;
            self.recover().await;
            let stages = self.take_stages(check);
            let called = !stages.is_empty() || news;
            if called {
                self.is_dormant = check && stages.iter().all(|stage| stage.moved.is_none());
                self.stage(&stages).await?;
            }
            if check {
                self.metrics.set_partitions(self.ingests.len());
                self.report();
            }
            // The answer may have brought room.
            news = if more || called { false } else { self.wait().await };
        }
        self.readers.close();
        Ok(())
    }

    fn next_check(&self) -> Instant {
        let is_idle = self.unopened.is_empty()
            && self.waiting.is_empty()
            && self.problems.is_empty()
            && self.ingests.values().all(PartitionIngest::is_at_end);
        if is_idle { self.idle_check } else { self.busy_check }
    }

    /// Takes in a new assignment, and says whether there was one.
    fn take_share(&mut self) -> anyhow::Result<bool> {
        let share = self.share.borrow_and_update();
        if !share.has_changed() {
            return Ok(false);
        }
        let ours = share.partitions.clone();
        drop(share);
        let is_gone = |ingest: &&PartitionIngest| {
            ours.get(&ingest.partition).is_none_or(|id| id.contradicts(ingest.cursors.topic_id))
        };
        let gone: Vec<_> =
            self.ingests.values().filter(is_gone).map(|ingest| ingest.partition.clone()).collect();
        self.forget(&gone)?;
        self.unopened =
            ours.into_keys().filter(|partition| !self.ingests.contains_key(partition)).collect();
        Ok(true)
    }

    /// Drops all that is known of these partitions, so that they start again from Redis.
    fn forget(&mut self, partitions: &[Partition]) -> anyhow::Result<()> {
        for partition in partitions {
            self.ingests.remove(partition);
            self.unopened.insert(partition.clone());
        }
        Ok(self.readers.stop(partitions)?)
    }

    /// Loads the cursors of those partitions that the committer has opened.
    async fn open(&mut self) {
        if self.unopened.is_empty() {
            return;
        }
        let partitions = Vec::from_iter(self.unopened.iter().cloned());
        let found = self.redis.observe(self.store.cursors(&partitions).await).unwrap_or_default();
        if found.iter().all(Option::is_none) {
            return;
        }
        // After the tokens, which a change of the pauses replaces.
        let Some(pauses) = self.redis.observe(self.store.pauses().await) else { return };
        for (partition, found) in partitions.into_iter().zip(found) {
            let limit = pauses.limit(&partition);
            let id = self.share.borrow().partitions.get(&partition).copied().unwrap_or_default();
            // Cursors of a topic that was deleted would skip records of the new one.
            if let Some((cursors, token)) =
                found.filter(|(cursors, _)| !cursors.topic_id.contradicts(id))
            {
                self.unopened.remove(&partition);
                self.touched.insert(partition.clone());
                self.ingests.insert(
                    partition.clone(),
                    PartitionIngest::new(partition, cursors, token, &self.cursor_rules, limit),
                );
            }
        }
    }

    /// What has moved; with `check`, the tokens of the rest too.
    fn take_stages(&mut self, check: bool) -> Vec<StageRequest> {
        self.update_more_coming(check);
        if check {
            return self.ingests.values_mut().map(PartitionIngest::take_stage).collect();
        }
        let stage = |partition| {
            self.ingests
                .get_mut(partition)
                .filter(|ingest| ingest.moved)
                .map(PartitionIngest::take_stage)
        };
        self.touched.iter().filter_map(stage).collect()
    }

    async fn stage(&mut self, stages: &[StageRequest]) -> anyhow::Result<()> {
        let writes = stages.iter().any(|stage| !stage.batches.is_empty());
        let reply = loop {
            // A call that is dropped is stored whole or not at all.
            let Some(reply) = self.cx.stop.run_until_cancelled(self.store.stage(stages)).await
            else {
                return Ok(());
            };
            match reply {
                Ok(reply) => break reply,
                Err(error) if error.is_full() => return self.shrink_calls(stages).await,
                Err(error) => self.redis.failed(&error),
            }
            self.cx.stop.run_until_cancelled(sleep(Dependency::RETRY_PAUSE)).await;
        };
        self.redis.ok();
        if writes {
            self.full_pause = Dependency::RETRY_PAUSE;
            self.call_bytes =
                (self.call_bytes + self.call_bytes / 4).min(largest_call_bytes(self.cx));
        }
        for (stage, _) in stages.iter().zip(&reply.stored).filter(|(_, stored)| **stored) {
            stage.batches.iter().for_each(|(index, payloads)| self.metrics.staged(index, payloads));
        }
        let refused = stages.iter().zip(&reply.stored).filter(|(_, stored)| !**stored);
        let refused: Vec<_> = refused.map(|(stage, _)| stage.partition.clone()).collect();
        self.forget(&refused)?;
        let mut budget = Budget::new(
            &reply.usage,
            &self.cursor_rules,
            self.queue.max_staged,
            self.queue.max_parked,
        );
        budget.divide_among(self.share.borrow().ingestors);
        self.budget = Some((budget, reply.room));
        if !refused.is_empty() {
            self.open().await;
        }
        Ok(())
    }

    /// Redis is full. The call may be larger than it will ever take, so a smaller one is read.
    async fn shrink_calls(&mut self, stages: &[StageRequest]) -> anyhow::Result<()> {
        self.call_bytes = (self.call_bytes / 4).max(SMALLEST_CALL_BYTES);
        self.problems.redis_full = Some(Instant::now());
        self.report();
        self.forget(&Vec::from_iter(stages.iter().map(|stage| stage.partition.clone())))?;
        // Each try fetches from Kafka again, so they grow rarer for as long as none succeeds.
        self.cx.stop.run_until_cancelled(sleep(self.full_pause)).await;
        self.full_pause = (self.full_pause * 2).min(LONGEST_PAUSE);
        self.open().await;
        Ok(())
    }

    /// Waits until there may be something to do, and says whether Redis has news.
    async fn wait(&mut self) -> bool {
        let stalled = self.readers.stalled();
        let needs_redis =
            stalled.is_some() || !self.waiting.is_empty() || !self.unopened.is_empty();
        // Nothing else would tell one that is dormant of a seek before its next check.
        let listens = needs_redis || self.is_dormant;
        if let (true, None, Some((_, room))) = (listens, &self.awaiting_room, &self.budget) {
            let (store, room) = (self.store.clone(), room.clone());
            let limit = if needs_redis { store.heartbeat() } else { store.idle_interval() };
            self.awaiting_room = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                // The call that follows meets the same error, and reports it.
                let news = store.await_room(&room, limit).await;
                if news.is_err() {
                    sleep(Dependency::RETRY_PAUSE).await;
                }
                news.unwrap_or(true)
            })));
        }
        let patience =
            stalled.map(|since| since + reading::STALL_LIMIT).filter(|end| *end > Instant::now());
        let next_check = self.next_check();
        let room = async {
            match &mut self.awaiting_room {
                Some(waiting) => waiting.await.unwrap_or(true),
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            news = room => {
                self.awaiting_room = None;
                if news && self.is_dormant {
                    self.idle_check = Instant::now();
                }
                return news || needs_redis;
            }
            () = self.readers.arrived.notified() => {}
            Ok(()) = self.share.changed() => self.share.mark_changed(),
            () = sleep_until(patience.map_or(next_check, |end| end.min(next_check))) => {}
            () = self.cx.stop.cancelled() => {}
        }
        false
    }
}

fn largest_call_bytes(cx: &Context) -> u64 {
    (PROCESS_CALL_BYTES / cx.queue_count.max(1) as u64).clamp(512 << 10, 2 << 20)
}
