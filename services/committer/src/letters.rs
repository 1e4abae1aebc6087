//! Dead letters. A message is finished only when the broker has confirmed its letter.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use offramp_core::{MessageRef, Outcome, Run, RunEntry, TopicId};
use offramp_kafka::{Error, Outgoing, Producer};
use offramp_protocol::{Code, Problem, Record, letter};
use offramp_store::{Claim, ClaimRequest, ClaimResult, LaneBacklog, PayloadRange, Session};
use tokio::time::{Instant, timeout};
use tracing::{debug, warn};

use crate::Committer;

const WANT: ClaimRequest =
    ClaimRequest { mode: offramp_store::ClaimMode::Work, chains: 512, messages: 0, bytes: 8 << 20 };
/// How long a letter that could not be written waits for its next try.
const PAUSE: Duration = Duration::from_secs(5);
/// How long letters that are on their way may hold up the end of the process.
const LAST_WRITE: Duration = Duration::from_secs(1);
const SHOWN: usize = 10;

pub(crate) struct Letters<'a> {
    committer: &'a Committer,
    session: Session,
    /// Made, with the topic, when the first letter needs it.
    producer: Option<TopicProducer>,
    failing: BTreeMap<MessageRef, (Problem, Instant)>,
}

/// A producer, and the id of the topic that it has written to. It cannot go on with a new topic of
/// the same name.
type TopicProducer = (Producer, Option<TopicId>);

/// How one letter went: `None` if its payload is not in Redis.
type Written = Option<Result<(), (Error, i64)>>;

impl<'a> Letters<'a> {
    pub fn new(committer: &'a Committer) -> Self {
        Self {
            committer,
            session: Session::for_letters(),
            producer: None,
            failing: BTreeMap::new(),
        }
    }

    pub async fn run(mut self) {
        let Committer { cx, store, presence, redis, .. } = self.committer;
        let mut work = pin!(async {
            while cx.stop.run_until_cancelled(presence.lead()).await.is_some() {
                let Some(answer) = self.exchange(WANT).await else { continue };
                self.report();
                if !answer.claims.is_empty() {
                    self.deliver(&answer.claims).await;
                } else if answer.left == LaneBacklog::Nothing {
                    let woken =
                        cx.stop.run_until_cancelled(store.await_letters(self.pause())).await;
                    woken.map(|woken| redis.observe(woken));
                }
            }
            if self.session.has_claims() {
                self.exchange(ClaimRequest::default()).await;
            }
        });
        if cx.stop.run_until_cancelled(&mut work).await.is_none() {
            let _ = timeout(LAST_WRITE, work).await;
        }
    }

    /// How long to wait for letters before the next report.
    fn pause(&self) -> Duration {
        let store = &self.committer.store;
        if self.failing.is_empty() { store.idle_interval() } else { store.heartbeat() }
    }

    /// `None` if Redis has refused the session.
    async fn exchange(&mut self, want: ClaimRequest) -> Option<ClaimResult> {
        let Committer { store, redis, .. } = self.committer;
        let call = self.session.exchange(store, want);
        self.session.receive(redis.persist(|| store.exchange(&call)).await)
    }

    async fn deliver(&mut self, claims: &[Claim]) {
        let (committer, producer) = (self.committer, self.producer.take());
        let mut writing = pin!(write_all(committer, producer, claims));
        // The broker may take longer than the lease.
        let written = loop {
            match timeout(committer.store.heartbeat(), &mut writing).await {
                Ok((producer, written)) => {
                    self.producer = producer;
                    break written;
                }
                Err(_) => drop(self.exchange(ClaimRequest::default()).await),
            }
        };
        let mut written = written.into_iter();
        for claim in claims {
            let judge = |(entry, written)| self.judge(&claim.run, entry, written);
            let outcomes: Vec<_> = claim.run.entries.iter().zip(&mut written).map(judge).collect();
            self.session.add_outcomes(claim, outcomes.into_iter().enumerate());
        }
    }

    fn judge(&mut self, run: &Run, entry: &RunEntry, written: Written) -> Outcome {
        let Committer { queue, store, metrics, .. } = self.committer;
        let (message, partition) = (run.message(entry), &run.header.partition);
        let known = self.failing.remove(&message).is_some();
        match written {
            None => Outcome::Missing { revision: run.payload(entry).revision },
            Some(Ok(())) => {
                metrics.letter_written(run, entry);
                Outcome::Done
            }
            Some(Err((error, offset))) => {
                metrics.letter_failures.inc();
                let mut problem = error.problem(Code::DeadLetterFailing, store.now());
                problem.message = format!(
                    "the dead letter of {partition}/{offset} cannot be written to {}: {}",
                    queue.dead_letter, problem.message
                );
                if self.failing.len() < SHOWN {
                    if !known {
                        warn!("{problem}");
                    }
                    self.failing.insert(message, (problem.at(partition, offset), Instant::now()));
                }
                Outcome::Busy { after: Some(PAUSE), error: error.to_string() }
            }
        }
    }

    fn report(&mut self) {
        // One that has not come back was dealt with by an operator.
        self.failing.retain(|_, (_, failed)| failed.elapsed() < 2 * PAUSE);
        let problems = self.failing.values().map(|(problem, _)| problem.clone()).collect();
        self.committer.presence.report(&[Code::DeadLetterFailing], problems);
    }
}

/// Writes the letter of every ticket. The producer comes back only if the topic is in order.
async fn write_all(
    committer: &Committer,
    producer: Option<TopicProducer>,
    claims: &[Claim],
) -> (Option<TopicProducer>, Vec<Written>) {
    let Committer { cx, queue, store, cluster, redis, .. } = committer;
    let entries: Vec<_> = claims
        .iter()
        .flat_map(|claim| claim.run.entries.iter().map(|entry| (&claim.run, entry)))
        .collect();
    let span = |(run, entry): &(&Run, &RunEntry)| PayloadRange {
        payload: run.payload(entry),
        range: entry.start..entry.start + entry.bytes,
    };
    let spans: Vec<_> = entries.iter().map(span).collect();
    let payloads = redis.persist(|| store.read(&spans)).await;
    // The topic may have been deleted, or set to compact, since the last letter.
    let producer = cluster.ensure_archive(&queue.dead_letter, queue).await.and_then(|topic| {
        match producer.filter(|(_, id)| id.is_some() && *id == topic.id) {
            Some(producer) => Ok(producer),
            None => Ok((Producer::for_archives(&cx.config.kafka)?, topic.id)),
        }
    });
    let write_one =
        |n: usize| write(committer, &producer, entries[n].0, entries[n].1, &payloads[n]);
    let mut written = join_all((0..entries.len()).map(write_one)).await;
    // The broker refuses a whole batch for one record that is too large or invalid.
    for (n, written) in written.iter_mut().enumerate().filter(|_| entries.len() > 1) {
        if let Some(Err((Error::TooLarge { .. } | Error::Invalid { .. }, _))) = written {
            *written = write_one(n).await;
        }
    }
    let is_sound = |written: &Written| {
        matches!(written, None | Some(Ok(()) | Err((Error::TooLarge { .. }, _))))
    };
    (producer.ok().filter(|_| written.iter().all(is_sound)), written)
}

async fn write(
    committer: &Committer,
    producer: &Result<TopicProducer, Error>,
    run: &Run,
    entry: &RunEntry,
    payload: &Bytes,
) -> Written {
    let (queue, header) = (&committer.queue, &run.header);
    let record = Record::read(payload).ok()?;
    let about = header.letters.iter().find(|letter| letter.message == run.message(entry))?;
    let added = letter::headers((&queue.name, &queue.group), (header, entry), &record, about);
    let headers: Vec<_> = record
        .headers
        .chain(added.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))))
        .collect();
    let outgoing = Outgoing {
        topic: &queue.dead_letter,
        partition: None,
        key: record.key,
        value: record.value,
        headers: &headers,
    };
    let sent = match producer {
        Ok((producer, _)) => producer.send(outgoing).await.map(drop),
        Err(error) => Err(error.clone()),
    };
    debug!(written = sent.is_ok(), "dead letter of {}/{}", header.partition, record.position());
    Some(sent.map_err(|error| (error, record.position())))
}
