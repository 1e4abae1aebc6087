//! What runs every handler.
//!
//! The *link* talks to Redis, on a thread of its own, so that no handler can cost the worker its
//! lease. It puts claimed messages on the *desk*. Each of `concurrency` *slots* takes messages from
//! there, calls the handler and leaves the outcomes for the link to report.

mod ack_batcher;
mod acks;
mod claim_loop;
mod fetch;
mod fetched_claim;
mod local_queue;
mod metrics;
mod prefetch;
mod slot;
mod unsettled;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use offramp_config::Queue;
use offramp_core::Outcome;
use offramp_runtime::{CancellationToken, Context, Service};
use offramp_store::Stores;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{Instrument, Span, warn};

pub(crate) use self::acks::Acks;
use self::claim_loop::ClaimLoop;
pub(crate) use self::fetched_claim::FetchedClaim;
use self::local_queue::LocalQueue;
use self::metrics::Metrics;
use self::slot::Slot;
pub(crate) use self::unsettled::LateAnswer;
use crate::message::Message;

/// How long the last outcomes may take to reach Redis.
const LAST_REPORT: Duration = Duration::from_secs(1);

/// One slot's way of running messages.
pub(crate) trait Handler: Send + 'static {
    /// Whether the slot counts as free, and has messages claimed for it, only once it is `wanted`.
    const ON_DEMAND: bool = false;

    /// How many messages one call takes at most. Under `order` no two of them share a key.
    fn batch(&self) -> usize {
        1
    }

    /// How long a call should take, if calls are to be smaller than `batch` when that is longer.
    fn call_time(&self) -> Option<Duration> {
        None
    }

    /// Which of these messages make the next call, if not all. The others go to other slots.
    fn narrow(&self, _: &[Message]) -> Option<Range<usize>> {
        None
    }

    /// Runs the messages, and pushes one outcome for each, in their order.
    fn call(
        &mut self,
        messages: &[Message],
        outcomes: &mut Vec<Outcome>,
    ) -> impl Future<Output = ()> + Send;

    /// Ends whatever a call that was dropped has left running.
    fn abandon(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// After a call that has ended or was dropped: whether a server may still be working on it.
    fn take_unsettled(&mut self) -> Option<LateAnswer> {
        None
    }

    /// With `ON_DEMAND`, waits until someone wants a message or the worker stops.
    fn wanted(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Winds down after the last call.
    fn close(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// Runs the queue's messages through `concurrency` handlers until it is stopped.
pub(crate) async fn run<H: Handler>(
    cx: Context,
    queue: Arc<Queue>,
    stores: Stores,
    handler: impl FnMut() -> H,
) -> anyhow::Result<()> {
    run_with_acks(cx, queue, stores, None, handler).await
}

/// The same, for a program that wants to know what Redis says to its outcomes.
pub(crate) async fn run_with_acks<H: Handler>(
    cx: Context,
    queue: Arc<Queue>,
    stores: Stores,
    acks: Option<Arc<Acks>>,
    mut handler: impl FnMut() -> H,
) -> anyhow::Result<()> {
    let store = stores.open(&queue)?;
    let handlers: Vec<_> = (0..queue.concurrency).map(|_| handler()).collect();
    let local = Arc::new(LocalQueue::new(
        &queue,
        Metrics::new(&cx, &queue),
        handlers.first().map_or(1, H::batch),
        handlers.first().and_then(H::call_time),
    ));
    if H::ON_DEMAND {
        local.mark_unavailable(queue.concurrency);
    }
    let abort = CancellationToken::new();
    // Whatever ends this function also ends the calls and the link.
    let _guard = abort.clone().drop_guard();
    let give_up = CancellationToken::new();
    let _loop_guard = give_up.clone().drop_guard();

    let (loop_cx, loop_queue, loop_local, loop_abort) =
        (cx.clone(), queue.clone(), local.clone(), abort.clone());
    let (ended, mut claim_loop) = tokio::sync::oneshot::channel::<()>();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let claiming = async move {
        let claim_loop = ClaimLoop::new(&loop_cx, loop_queue, store, loop_local, loop_abort, acks);
        give_up.run_until_cancelled(claim_loop.run()).await;
        let _ = ended.send(());
    };
    let claiming = claiming.instrument(Span::current());
    std::thread::Builder::new().name("link".into()).spawn(move || runtime.block_on(claiming))?;

    let (mut slots, tracer) = (JoinSet::new(), cx.tracing.tracer(Service::Worker));
    for handler in handlers {
        slots.spawn(
            Slot::new(handler, queue.clone(), local.clone(), tracer.clone())
                .run()
                .in_current_span(),
        );
    }
    tokio::select! {
        () = cx.stop.cancelled() => {}
        Some(ended) = slots.join_next() => ended.context("a handler's slot has failed")?,
        _ = &mut claim_loop => anyhow::bail!("the link to Redis has failed"),
    }

    local.close();
    let mut join = async || while slots.join_next().await.is_some() {};
    if timeout(queue.shutdown_timeout, join()).await.is_err() {
        warn!("shutdown_timeout is over; cancelling the open calls, which spends no attempt");
        abort.cancel();
        join().await;
    }
    if timeout(LAST_REPORT, claim_loop).await.is_err() {
        warn!("stopping before Redis has the last outcomes; those messages will run again");
    }
    Ok(())
}
