//! One of the worker's `concurrency` callers of the handler.

use std::pin::pin;
use std::sync::Arc;
use std::time::SystemTime;

use offramp_config::{Queue, format_duration};
use offramp_core::{Outcome, Timestamp};
use offramp_runtime::{KeyValue, Tracer, message_attributes};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, Span};

use super::local_queue::{LocalQueue, SlotBuffer};
use super::{Handler, unsettled};
use crate::message::Message;

pub(super) struct Slot<H> {
    handler: H,
    queue: Arc<Queue>,
    local: Arc<LocalQueue>,
    tracer: Tracer,
    buffer: SlotBuffer,
    /// The messages of the call, and what becomes of them.
    calling: Vec<Message>,
    outcomes: Vec<Outcome>,
}

impl<H: Handler> Slot<H> {
    pub fn new(handler: H, queue: Arc<Queue>, local: Arc<LocalQueue>, tracer: Tracer) -> Self {
        Self {
            handler,
            queue,
            local,
            tracer,
            buffer: SlotBuffer::default(),
            calling: Vec::new(),
            outcomes: Vec::new(),
        }
    }

    pub async fn run(mut self) {
        let local = self.local.clone();
        while self.refill().await {
            let level = local.metrics.of(&self.buffer.unstarted[0].fetched.claim.run.header);
            let (mut began, mut waited, mut calls) = (Instant::now(), false, 0);
            while !self.buffer.unstarted.is_empty() {
                for _ in 0..self.local.batch {
                    let Some(message) = self.buffer.unstarted.pop_front() else { break };
                    self.calling.push(message);
                }
                if let Some(chosen) = self.handler.narrow(&self.calling) {
                    let chosen = Vec::from_iter(self.calling.drain(chosen));
                    self.buffer.unstarted.extend(self.calling.splice(.., chosen));
                    self.local.return_unstarted(&mut self.buffer);
                }
                if let Some(last) =
                    self.calling.last().filter(|last| !last.fetched.interval.is_zero())
                    && let start = last.fetched.start_of(last.position)
                    && start > began
                {
                    self.local.return_unstarted(&mut self.buffer);
                    sleep_until(start).await;
                    began = Instant::now();
                }
                waited |= if self.calling.iter().any(|message| message.fetched.sampled) {
                    self.call_traced().await
                } else {
                    self.call().await
                };
                assert_eq!(self.outcomes.len(), self.calling.len(), "each message has one outcome");
                if let Some(answer) = self.handler.take_unsettled() {
                    unsettled::watch(&local, &self.queue, &self.calling, answer);
                    self.buffer.ended.unsettled = true;
                }
                calls += 1;
                self.buffer.ended.handled += self.calling.len() as u64;
                self.buffer
                    .ended
                    .outcomes
                    .extend(self.calling.drain(..).zip(self.outcomes.drain(..)));
            }
            let took = began.elapsed();
            self.buffer.ended.busy += took;
            level.called(calls, took);
            if !waited {
                // A handler that never waits must not keep the thread from other tasks.
                tokio::task::coop::consume_budget().await;
            }
            if H::ON_DEMAND {
                local.become_unavailable(&mut self.buffer);
            }
        }
        self.handler.close().await;
    }

    #[inline]
    async fn refill(&mut self) -> bool {
        if H::ON_DEMAND {
            self.handler.wanted().await;
            self.local.become_available();
        }
        self.local.swap(&mut self.buffer).await
    }

    /// Says whether the call had to wait. One that ends at once costs no timer.
    #[inline]
    async fn call(&mut self) -> bool {
        let cut_short = {
            let mut call = pin!(self.handler.call(&self.calling, &mut self.outcomes));
            if futures_util::poll!(&mut call).is_ready() {
                return false;
            }
            self.local.return_unstarted(&mut self.buffer);
            tokio::select! {
                biased;
                () = call => return true,
                () = self.calling[0].fetched.void.cancelled() => Outcome::Cancelled,
                () = sleep(self.queue.timeout) => {
                    let error = format!("timed out after {}", format_duration(self.queue.timeout));
                    Outcome::Retry { after: None, error }
                }
            }
        };
        self.handler.abandon().await;
        self.outcomes.clear();
        self.outcomes.resize(self.calling.len(), cut_short);
        true
    }

    async fn call_traced(&mut self) -> bool {
        let mut spans = Vec::new();
        for (n, message) in self.calling.iter_mut().enumerate() {
            let Some(&stage) = message.record().trace else { continue };
            let mut attributes = message_attributes(
                "handle",
                &self.queue.group,
                message.source(),
                message.record().position(),
            );
            attributes.push(KeyValue::new("messaging.message.id", message.id()));
            attributes.push(KeyValue::new("offramp.attempt", i64::from(message.attempt())));
            attributes.push(KeyValue::new("offramp.priority", message.priority().to_owned()));
            let (span, ids) = self.tracer.handle_span(stage, attributes);
            message.span = Some(Box::new(ids));
            spans.push((n, span));
            let (run, now) =
                (&message.fetched.claim.run, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
            self.buffer.ended.starts.push((
                run.message(&run.entries[message.position]),
                Timestamp(now.as_millis() as u64),
            ));
        }
        let Some(first) = spans.first().map(|(_, span): &(_, Span)| span.clone()) else {
            return self.call().await;
        };
        let waited = self.call().instrument(first).await;
        for (n, span) in spans {
            if let Some(error) = self.outcomes.get(n).and_then(Outcome::error) {
                Tracer::fail(&span, error);
            }
        }
        waited
    }
}
