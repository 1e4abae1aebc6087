//! Code that runs around every message, whichever way it is handled.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use offramp_core::Outcome;

use super::failure::catch_panic_now;
use crate::{Failure, Message, engine};

/// Sees each message before and after its handler: for auditing, metrics and checks.
///
/// Interceptors nest: the first that was [added](crate::Worker::wrap) is the first to see a
/// message and the last to see its result. They run in the handler's task, so they should not
/// block.
///
/// ```
/// use std::time::Duration;
/// use offramp_worker::{Failure, Interceptor, Message};
///
/// struct Audit;
///
/// impl Interceptor for Audit {
///     fn before(&self, message: &Message) -> Result<(), Failure> {
///         message.header("tenant").map(drop).ok_or_else(|| Failure::reject("no tenant"))
///     }
///
///     fn after(&self, message: &Message, result: Result<(), &Failure>, took: Duration) {
///         println!("{}: {result:?} in {took:?}", message.id());
///     }
/// }
/// ```
#[allow(unused_variables, reason = "the names are documentation")]
pub trait Interceptor: Send + Sync + 'static {
    /// Runs before the message is decoded. A failure, or a panic, becomes the message's outcome,
    /// and neither later interceptors nor the handler see it.
    fn before(&self, message: &Message) -> Result<(), Failure> {
        Ok(())
    }

    /// Runs once for each `before` of this interceptor that succeeded, also if the call timed out
    /// or was cancelled. Redis has not heard the result yet.
    fn after(&self, message: &Message, result: Result<(), &Failure>, took: Duration) {}
}

pub(super) type Interceptors = Arc<[Box<dyn Interceptor>]>;

pub(super) struct Intercepted<H> {
    handler: H,
    interceptors: Interceptors,
    /// The messages that the handler has now, and since when.
    admitted: Vec<Message>,
    began: Instant,
}

impl<H> Intercepted<H> {
    pub fn new(handler: H, interceptors: Interceptors) -> Self {
        Self { handler, interceptors, admitted: Vec::new(), began: Instant::now() }
    }

    fn enter(&self, message: &Message) -> Result<(), Failure> {
        // Looking for a receipt is no attempt.
        if message.is_given_up() {
            return Ok(());
        }
        for (depth, interceptor) in self.interceptors.iter().enumerate() {
            catch_panic_now(|| interceptor.before(message))
                .inspect_err(|failure| self.leave(depth, message, Err(failure)))?;
        }
        Ok(())
    }

    fn leave(&self, depth: usize, message: &Message, result: Result<(), &Failure>) {
        if message.is_given_up() {
            return;
        }
        let took = self.began.elapsed();
        for interceptor in self.interceptors[..depth].iter().rev() {
            // The handler has had its effect, so a panic here must not change the outcome.
            let _ = catch_panic_now(|| {
                interceptor.after(message, result, took);
                Ok(())
            });
        }
    }
}

impl<H: engine::Handler> engine::Handler for Intercepted<H> {
    const ON_DEMAND: bool = H::ON_DEMAND;

    fn batch(&self) -> usize {
        self.handler.batch()
    }

    fn call_time(&self) -> Option<Duration> {
        self.handler.call_time()
    }

    fn narrow(&self, messages: &[Message]) -> Option<Range<usize>> {
        self.handler.narrow(messages)
    }

    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        self.began = Instant::now();
        let mut refused = Vec::new();
        for (n, message) in messages.iter().enumerate() {
            match self.enter(message) {
                Ok(()) => self.admitted.push(message.clone()),
                Err(failure) => refused.push((n, failure.outcome())),
            }
        }
        if !self.admitted.is_empty() {
            self.handler.call(&self.admitted, outcomes).await;
        }
        for (message, outcome) in self.admitted.iter().zip(&*outcomes) {
            let failure = Failure::of(outcome);
            self.leave(self.interceptors.len(), message, failure.as_ref().map_or(Ok(()), Err));
        }
        self.admitted.clear();
        for (n, outcome) in refused {
            outcomes.insert(n, outcome);
        }
    }

    async fn abandon(&mut self) {
        self.handler.abandon().await;
        let failure = Failure::retry("the call timed out or was cancelled");
        for message in std::mem::take(&mut self.admitted) {
            self.leave(self.interceptors.len(), &message, Err(&failure));
        }
    }

    async fn wanted(&mut self) {
        self.handler.wanted().await;
    }

    async fn close(&mut self) {
        self.handler.close().await;
    }
}
