//! The engine that runs every kind of handler, whether built in or written by the user.
//!
//! The claim loop talks to Redis on a thread of its own, so that a handler that blocks cannot cost
//! the worker its lease. It puts claimed messages on the local queue. Each of the `concurrency`
//! slots takes messages from there, calls its [`SlotHandler`] and leaves the outcomes for the claim
//! loop to report.

mod ack_batcher;
mod acks;
mod backing_off;
mod claim_loop;
mod fetch;
mod fetched_claim;
mod local_queue;
mod metrics;
mod prefetch;
mod slot;
mod slot_tenants;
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

pub(crate) use self::acks::AckTracker;
use self::claim_loop::ClaimLoop;
pub(crate) use self::fetched_claim::FetchedClaim;
use self::local_queue::LocalQueue;
use self::metrics::Metrics;
use self::slot::Slot;
pub(crate) use self::unsettled::LateResponse;
use crate::message::Message;

/// How long a shutdown waits for the last outcomes to reach Redis.
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs messages for one slot. Each slot has its own instance, and makes one call at a time.
pub(crate) trait SlotHandler: Send + 'static {
    /// If true, the slot counts as free, and has messages claimed for it, only after
    /// `wait_for_demand` returns.
    const ON_DEMAND: bool = false;

    /// The most messages that one call takes. Under `order` no two of them share a key.
    fn max_call_size(&self) -> usize {
        1
    }

    /// How long a call should take. If set, a call gets fewer than `max_call_size` messages when
    /// that many would take longer.
    fn target_call_time(&self) -> Option<Duration> {
        None
    }

    /// The outcome of a message that is not to be given to the handler at all.
    fn outcome_without_call(&self, _: &Message) -> Option<Outcome> {
        None
    }

    /// Picks the messages for the next call, or `None` for all. The rest go to other slots.
    fn select_for_call(&self, _: &[Message]) -> Option<Range<usize>> {
        None
    }

    /// Runs the messages, and pushes one outcome for each, in their order.
    fn call(
        &mut self,
        messages: &[Message],
        outcomes: &mut Vec<Outcome>,
    ) -> impl Future<Output = ()> + Send;

    /// Stops whatever is still running after the future of `call` was dropped.
    fn abort_call(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Asked after every call, finished or dropped. If a server may still be working on the call,
    /// this returns a future for that server's response.
    fn take_unsettled(&mut self) -> Option<LateResponse> {
        None
    }

    /// With `ON_DEMAND`, waits until the program asks for a message or the worker stops.
    fn wait_for_demand(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Releases the handler's resources after the last call.
    fn close(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// Runs the queue's messages through `concurrency` handlers until the worker is stopped.
pub(crate) async fn run<H: SlotHandler>(
    cx: Context,
    queue: Arc<Queue>,
    stores: Stores,
    handler: impl FnMut() -> H,
) -> anyhow::Result<()> {
    run_with_acks(cx, queue, stores, None, handler).await
}

/// Like [`run`], and also tells `acks` whether Redis accepts each outcome.
pub(crate) async fn run_with_acks<H: SlotHandler>(
    cx: Context,
    queue: Arc<Queue>,
    stores: Stores,
    acks: Option<Arc<AckTracker>>,
    mut handler: impl FnMut() -> H,
) -> anyhow::Result<()> {
    let store = stores.open(&queue)?;
    let handlers: Vec<_> = (0..queue.concurrency).map(|_| handler()).collect();
    let local = Arc::new(LocalQueue::new(
        &queue,
        Metrics::new(&cx, &queue),
        handlers.first().map_or(1, H::max_call_size),
        handlers.first().and_then(H::target_call_time),
    ));
    if H::ON_DEMAND {
        local.mark_unavailable(queue.concurrency);
    }
    let abort = CancellationToken::new();
    // However this function ends, the guards also stop the handler calls and the claim loop.
    let _guard = abort.clone().drop_guard();
    let stop_claim_loop = CancellationToken::new();
    let _loop_guard = stop_claim_loop.clone().drop_guard();

    let (loop_cx, loop_queue, loop_local, loop_abort) =
        (cx.clone(), queue.clone(), local.clone(), abort.clone());
    let (ended, mut claim_loop) = tokio::sync::oneshot::channel::<()>();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let claiming = async move {
        let claim_loop = ClaimLoop::new(&loop_cx, loop_queue, store, loop_local, loop_abort, acks);
        stop_claim_loop.run_until_cancelled(claim_loop.run()).await;
        let _ = ended.send(());
    };
    let claiming = claiming.instrument(Span::current());
    std::thread::Builder::new()
        .name("claim-loop".into())
        .spawn(move || runtime.block_on(claiming))?;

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
        _ = &mut claim_loop => anyhow::bail!("the loop that claims messages from Redis has failed"),
    }

    local.close();
    let mut join = async || while slots.join_next().await.is_some() {};
    if timeout(queue.shutdown_timeout, join()).await.is_err() {
        warn!("shutdown_timeout is over; cancelling the open calls, which spends no attempt");
        abort.cancel();
        join().await;
    }
    if timeout(FINAL_REPORT_TIMEOUT, claim_loop).await.is_err() {
        warn!("stopping before Redis has the last outcomes; those messages will run again");
    }
    Ok(())
}
