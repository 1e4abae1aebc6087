//! Polling for messages and acknowledging them, for a program that keeps its own loop.

use std::fmt;
use std::sync::Arc;

use offramp_core::Outcome;
use offramp_runtime::CancellationToken;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::engine::{self, Acks};
use crate::{Error, Failure, Message, Worker};

impl Worker {
    /// Starts a [`Consumer`], which hands out jobs until `stop` completes.
    ///
    /// ```no_run
    /// use offramp_worker::{Config, Failure, Message, Worker};
    ///
    /// # async fn transcode(_: &Message) -> Result<(), Failure> { Ok(()) }
    /// # async fn example(config: Config) -> Result<(), offramp_worker::Error> {
    /// let mut jobs = Worker::new(&config, "video")?.consumer(tokio::signal::ctrl_c()).await?;
    /// while let Some(job) = jobs.next().await? {
    ///     match transcode(job.message()).await {
    ///         Ok(()) => job.ack().await?,
    ///         Err(failure) => job.fail(failure).await?,
    ///     }
    /// }
    /// jobs.close().await
    /// # }
    /// ```
    pub async fn consumer(mut self, stop: impl Future + Send + 'static) -> Result<Consumer, Error> {
        self.refuse_exactly_once()?;
        let shared = Arc::new(Shared {
            demand: Semaphore::new(0),
            stopped: CancellationToken::new(),
            acks: self.acks.get_or_insert_default().clone(),
        });
        let (sender, jobs) = mpsc::channel(self.queue.concurrency);
        let giver = Giver { shared: shared.clone(), jobs: sender, is_wanted: false };
        let stopped = shared.stopped.clone();
        let stop = async move {
            stopped.run_until_cancelled(async { drop(stop.await) }).await;
            stopped.cancel();
        };
        let (started, has_started) = oneshot::channel();
        let engine = tokio::spawn(self.serve(stop, move |_, _| {
            let _ = started.send(());
            Ok(move || giver.clone())
        }));
        let mut consumer =
            Consumer { shared, jobs, engine: Some(engine), has_asked: false, out: Arc::new(()) };
        if has_started.await.is_err() {
            consumer.join().await?;
        }
        Ok(consumer)
    }
}

/// Hands out a queue's messages as [`Job`]s.
///
/// Messages are claimed as [`next`](Consumer::next) asks for them, so a slow consumer keeps none
/// from other workers. Leases are renewed in the background, however rarely it is called.
pub struct Consumer {
    shared: Arc<Shared>,
    jobs: mpsc::Receiver<Offer>,
    engine: Option<JoinHandle<Result<(), Error>>>,
    /// A `next` that was dropped has left its request standing.
    has_asked: bool,
    /// Every job that the program holds has a clone.
    out: Arc<()>,
}

struct Shared {
    /// A permit lets one slot fetch one message.
    demand: Semaphore,
    stopped: CancellationToken,
    acks: Arc<Acks>,
}

/// A message, and the way back to the slot that waits for its outcome.
struct Offer {
    message: Message,
    verdict: oneshot::Sender<(Outcome, Option<oneshot::Sender<()>>)>,
}

impl Consumer {
    /// Waits for the next job; `None` once the consumer is stopped.
    ///
    /// Up to `concurrency` jobs may be open at once, in any tasks; beyond that it waits for one
    /// to end. It is safe to cancel, as in `select!`: the next call gets the job.
    pub async fn next(&mut self) -> Result<Option<Job>, Error> {
        loop {
            if !std::mem::replace(&mut self.has_asked, true) {
                self.shared.demand.add_permits(1);
            }
            let offer = tokio::select! {
                biased;
                () = self.shared.stopped.cancelled() => None,
                offer = self.jobs.recv() => offer,
            };
            let Some(offer) = offer else { break };
            self.has_asked = false;
            if !offer.verdict.is_closed() {
                let acks = self.shared.acks.clone();
                return Ok(Some(Job { offer, acks, _out: self.out.clone() }));
            }
        }
        // The worker waits for open jobs, which the caller cannot end while it waits here.
        if Arc::strong_count(&self.out) == 1 || !self.shared.stopped.is_cancelled() {
            self.join().await?;
        }
        self.stop();
        Ok(None)
    }

    /// Stops, gives open jobs `shutdown_timeout` to end, and returns when Redis has their outcomes.
    /// Dropping a consumer starts the same, but a program that then exits may cut it short.
    pub async fn close(mut self) -> Result<(), Error> {
        self.join().await
    }

    fn stop(&mut self) {
        self.shared.stopped.cancel();
        self.jobs.close();
        while let Ok(unseen) = self.jobs.try_recv() {
            let _ = unseen.verdict.send((Outcome::Returned, None));
        }
    }

    async fn join(&mut self) -> Result<(), Error> {
        self.stop();
        let Some(engine) = &mut self.engine else { return Ok(()) };
        let ended = engine.await;
        self.engine = None;
        ended.map_err(Error::new)?
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").finish_non_exhaustive()
    }
}

/// A message that is this program's to finish, within the queue's `timeout`.
///
/// Dropping it fails the attempt, and the message is retried.
#[must_use = "a job that is dropped is retried"]
pub struct Job {
    offer: Offer,
    acks: Arc<Acks>,
    _out: Arc<()>,
}

impl Job {
    /// The message.
    pub fn message(&self) -> &Message {
        &self.offer.message
    }

    /// Finishes the message, and returns once Redis has that; it waits while Redis is down.
    ///
    /// An error means that the job was [cancelled](Job::cancelled) first, so the message may run
    /// again. The consumer itself can go on.
    pub async fn ack(self) -> Result<(), Error> {
        self.confirm(Outcome::Done).await
    }

    /// Finishes the message without waiting for Redis. A refusal arrives as
    /// [`Event::Refused`](crate::Event::Refused).
    pub fn ack_nowait(self) {
        self.end(Outcome::Done, None);
    }

    /// Retries or rejects the message, as the [`Failure`] says, and waits like [`Job::ack`].
    pub fn fail(
        self,
        failure: impl Into<Failure>,
    ) -> impl Future<Output = Result<(), Error>> + Send {
        self.confirm(failure.into().outcome())
    }

    /// Completes when the job is no longer this program's: it outlasted `timeout` or
    /// `shutdown_timeout`, or the worker lost its claim. Under `order`, work that goes on after
    /// this may overlap with the next message of its key.
    pub async fn cancelled(&mut self) {
        self.offer.verdict.closed().await;
    }

    async fn confirm(self, outcome: Outcome) -> Result<(), Error> {
        let (message, (accepted, answer)) = (self.message().clone(), oneshot::channel());
        self.end(outcome, Some(accepted));
        answer.await.map_err(|_| {
            Error::new(anyhow::anyhow!(
                "the outcome of {}/{} was refused, so the message may run again: the job timed \
                 out, or the worker has stopped or lost its claim",
                message.source(),
                message.record().position()
            ))
        })
    }

    fn end(self, outcome: Outcome, accepted: Option<oneshot::Sender<()>>) {
        let Offer { message, verdict } = self.offer;
        // A lost claim is reported as refused without this.
        if verdict.send((outcome, accepted)).is_err() && !message.fetched.void.is_cancelled() {
            self.acks.refuse(&message);
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(self.message()).finish()
    }
}

/// One slot's handler: its call lasts as long as the job.
#[derive(Clone)]
struct Giver {
    shared: Arc<Shared>,
    jobs: mpsc::Sender<Offer>,
    /// Stays set if an interceptor refuses the message, since the consumer still waits for one.
    is_wanted: bool,
}

impl Giver {
    async fn offer(&mut self, message: &Message) -> Outcome {
        // It also keeps the call from ending at once, which would bring the next one unasked.
        tokio::task::yield_now().await;
        self.is_wanted = false;
        let (verdict, ended) = oneshot::channel();
        if self.jobs.send(Offer { message: message.clone(), verdict }).await.is_err() {
            return Outcome::Returned;
        }
        let Ok((outcome, accepted)) = ended.await else {
            return Failure::retry("the job was dropped without an acknowledgement").outcome();
        };
        // Only now is it certain that this outcome, and no time-out, is what Redis will hear.
        if let Some(accepted) = accepted {
            self.shared.acks.expect(message, accepted);
        }
        outcome
    }
}

impl engine::Handler for Giver {
    const ON_DEMAND: bool = true;

    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        for message in messages {
            outcomes.push(self.offer(message).await);
        }
    }

    async fn wanted(&mut self) {
        let Shared { demand, stopped, .. } = &*self.shared;
        if !self.is_wanted
            && let Some(Ok(permit)) = stopped.run_until_cancelled(demand.acquire()).await
        {
            permit.forget();
            self.is_wanted = true;
        }
    }
}
