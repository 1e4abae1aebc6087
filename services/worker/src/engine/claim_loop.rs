//! The worker's side of Redis: one call reports outcomes, renews the lease and claims more.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use offramp_config::Queue;
use offramp_core::{Admission, Outcome};
use offramp_protocol::{Code, Problem};
use offramp_runtime::{CancellationToken, Context, Dependency, Service, instance_name};
use offramp_store::{ClaimMode, ClaimRequest, ClaimResult, Error, Presence, Session, Store};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::ack_batcher::AckBatcher;
use super::fetch::Fetcher;
use super::fetched_claim::ChainIndex;
use super::local_queue::{Ended, LocalQueue, STALE};
use super::prefetch::Prefetch;
use super::{Acks, FetchedClaim};
use crate::message::Message;

/// How many failures are logged in a second.
const LOGGED: u32 = 10;
/// How long cancelled calls are waited for. A process has a second of grace.
const CANCELLING: Duration = Duration::from_secs(2);

pub(super) struct ClaimLoop {
    queue: Arc<Queue>,
    group: Arc<str>,
    store: Store,
    local: Arc<LocalQueue>,
    presence: Presence,
    redis: Dependency,
    session: Session,
    prefetch: Prefetch,
    batcher: AckBatcher,
    fetcher: Fetcher,
    lease: Lease,
    ended: Ended,
    acks: Option<Arc<Acks>>,
    /// A blocking read cannot be called off, so it is kept until it returns.
    awaiting_work: Option<BoxFuture<'static, ()>>,
    handler_is_down: bool,
    logged: (Instant, u32),
}

/// What becomes of the calls if the lease is not renewed.
struct Lease {
    length: Duration,
    renewed: Instant,
    /// Whether any claim of the session was under `order`.
    ordered: bool,
    /// Cancels the calls that are open now.
    void: CancellationToken,
    /// Cancels all calls, at the end of a shutdown.
    abort: CancellationToken,
}

impl ClaimLoop {
    pub fn new(
        cx: &Context,
        queue: Arc<Queue>,
        store: Store,
        local: Arc<LocalQueue>,
        abort: CancellationToken,
        acks: Option<Arc<Acks>>,
    ) -> Self {
        let now = Instant::now();
        Self {
            group: queue.group.as_str().into(),
            presence: Presence::shared(&store, &queue, Service::Worker.name(), instance_name()),
            redis: cx.health.watch(store.name()),
            session: Session::for_work(),
            prefetch: Prefetch::new(queue.concurrency, queue.lease, cx.queue_count),
            batcher: AckBatcher::new(queue.concurrency, acks.is_some()),
            fetcher: Fetcher::default(),
            lease: Lease {
                length: queue.lease,
                renewed: now,
                ordered: false,
                void: abort.child_token(),
                abort,
            },
            ended: Ended::default(),
            acks,
            awaiting_work: None,
            handler_is_down: false,
            logged: (now, 0),
            queue,
            store,
            local,
        }
    }

    /// Runs until the desk is closed and every claimed message is reported.
    pub async fn run(mut self) {
        let mut woken = false;
        loop {
            let now = Instant::now();
            let (load, admission) = self.local.collect(&mut self.ended, now);
            self.local.metrics.set_busy_slots(load.busy_slots);
            self.settle(now);
            self.report_outage(admission);
            if load.closed && load.busy_slots == 0 && !self.session.has_claims() {
                return self.presence.leave().await;
            }
            if let Some(end) = self.batcher.skip_calls_until(&load, now) {
                sleep_until(end).await;
                continue;
            }
            let want = self.prefetch.want(&load, now);
            let (want, mut wake) = match admission {
                Admission::Everything => (want, None),
                Admission::Probe(probe) => (
                    want.filter(|want| want.chains > 0).map(|want| ClaimRequest {
                        mode: ClaimMode::Probe(probe),
                        chains: 1,
                        messages: 0,
                        ..want
                    }),
                    None,
                ),
                Admission::NothingUntil(time) => (None, Some(self.local.instant(time))),
            };
            let ask_at = want.as_ref().and_then(|want| self.prefetch.worth_asking(want));
            let renew_at =
                self.session.has_claims().then(|| self.lease.renewed + self.store.heartbeat());
            let report_at = self.session.has_news().then(|| self.batcher.report_at(&load));
            let call_at = [ask_at, renew_at, report_at].into_iter().flatten().min();
            if woken || call_at.is_some_and(|at| at <= now) {
                let mut want = want.unwrap_or_default();
                let with_report =
                    report_at.is_some_and(|at| at <= now || self.prefetch.suspect_waits());
                // A suspect may kill the process, and the outcomes that are held back with it.
                if report_at.is_some() && !with_report && want.mode == ClaimMode::Alone {
                    want.mode = ClaimMode::Work;
                }
                // After a refusal the prioritizer may be waiting to hear from every worker.
                woken = !self.exchange(want, with_report).await;
                continue;
            }
            if want.is_some() && ask_at.is_none() && self.awaiting_work.is_none() {
                self.awaiting_work = Some(Box::pin(await_work(self.store.clone())));
            }
            let stale_at = (load.chains > 0).then(|| now + STALE / 4);
            wake =
                [wake, call_at, stale_at, self.prefetch.alone_until()].into_iter().flatten().min();
            tokio::select! {
                () = self.local.news.notified() => {}
                Some(()) = OptionFuture::from(self.awaiting_work.as_mut()) => (self.awaiting_work, woken) = (None, true),
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
            }
            if woken
                && !self.session.has_claims()
                && self.lease.renewed.elapsed() >= self.store.heartbeat() / 2
            {
                self.fetcher.forget();
            }
        }
    }

    /// Moves what the slots have left into the next report.
    fn settle(&mut self, now: Instant) {
        let Ended { outcomes, returned, starts, handled, busy, .. } = &mut self.ended;
        for same in outcomes.chunk_by_mut(|a, b| Arc::ptr_eq(&a.0.fetched, &b.0.fetched)) {
            let fetched = same[0].0.fetched.clone();
            let header = &fetched.claim.run.header;
            if header.alone {
                self.prefetch.suspect_ended();
            }
            let has_failure = same.iter().any(|(_, outcome)| *outcome != Outcome::Done);
            if header.alone || header.ordered || has_failure {
                self.batcher.hurry();
            }
            let attempts = same.iter().filter(|(message, _)| !message.is_given_up());
            self.local.metrics.ended(&fetched, attempts.map(|(_, outcome)| outcome));
            let take = |(message, outcome): &mut (Message, Outcome)| {
                if let Some(error) = outcome.error().filter(|_| !message.is_given_up()) {
                    log_failure(&mut self.logged, message, error, now);
                }
                (message.position, std::mem::replace(outcome, Outcome::Done))
            };
            let is_ours = self.session.add_outcomes(&fetched.claim, same.iter_mut().map(take));
            if let Some(acks) = &self.acks {
                acks.note(&fetched, same.iter().map(|ended| ended.0.position).collect(), is_ours);
            }
        }
        outcomes.clear();
        for (fetched, entries) in returned.drain(..) {
            self.batcher.hurry();
            self.session.add_outcomes(
                &fetched.claim,
                entries.map(|position| (position, Outcome::Returned)),
            );
        }
        // After the outcomes were collected, so that none is reported before its unsettled call.
        if self.local.unsettled.report_to(&mut self.session, || self.store.now()) {
            self.batcher.hurry();
        }
        let report = self.session.report();
        report.starts.append(starts);
        report.handled += std::mem::take(handled);
        report.busy += std::mem::take(busy);
    }

    /// False if Redis has refused the session.
    async fn exchange(&mut self, want: ClaimRequest, with_report: bool) -> bool {
        let call = match with_report {
            true => self.session.exchange(&self.store, want),
            false => self.session.claim(&self.store, want),
        };
        // A repeated call renews nothing, so the lease counts from the first try.
        let (had_claims, sent) = (self.session.has_claims(), Instant::now());
        self.batcher.called(with_report, sent);
        let reply = loop {
            if let Some(reply) = self.lease.guard(&self.redis, self.store.exchange(&call)).await {
                break reply;
            }
        };
        let answer = self.session.receive(reply);
        if let Some(acks) = &self.acks {
            acks.answer(answer.is_some());
        }
        let Some(answer) = answer else {
            if had_claims {
                warn!("Redis no longer knows this worker's claims; their calls are cancelled");
            }
            self.local.withdraw();
            self.lease.cancel_calls();
            // The next call to Redis stands for "nothing of mine is running, apart from these".
            let _ = timeout(CANCELLING, self.local.calls_ended()).await;
            self.local.unsettled.report_again();
            return false;
        };
        let heard = Instant::now();
        self.lease.renewed = sent;
        self.prefetch.observe(&want, &answer, heard);
        if matches!(want.mode, ClaimMode::Probe(_)) && !answer.claims.is_empty() {
            self.local.probed();
        }
        let claims = self.unpack(answer, heard).await;
        self.local.deliver(claims, self.lease.end());
        true
    }

    async fn unpack(&mut self, answer: ClaimResult, heard: Instant) -> Vec<FetchedClaim> {
        let fetched = loop {
            if let Some(fetched) =
                self.lease.guard(&self.redis, self.fetcher.fetch(&self.store, &answer.claims)).await
            {
                break fetched;
            }
        };
        let (mut start, interval) = answer
            .pace
            .map_or((Instant::now(), Duration::ZERO), |(wait, interval)| (heard + wait, interval));
        let mut claims = Vec::with_capacity(answer.claims.len());
        for (claim, (spans, places)) in answer.claims.into_iter().zip(fetched) {
            let (count, chain_index) =
                (claim.run.entries.len(), ChainIndex::of(&claim.run.entries));
            self.lease.ordered |= claim.run.header.ordered;
            let (group, void) = (self.group.clone(), self.lease.void.clone());
            let mut fetched = FetchedClaim {
                claim,
                group,
                id_prefix: OnceLock::new(),
                spans,
                places,
                chain_index,
                sampled: false,
                start,
                interval,
                void,
            };
            start = fetched.start_of(count);
            match (0..count)
                .try_fold(false, |sampled, n| Some(fetched.record(n)?.trace.is_some() || sampled))
            {
                Some(sampled) => {
                    fetched.sampled = sampled;
                    self.local.metrics.claimed(&fetched, self.store.now());
                    claims.push(fetched);
                }
                None => self.send_back(&fetched),
            }
        }
        claims
    }

    /// Returns a claim of which some batch is not there. The prioritizer knows whether it was
    /// copied or is lost.
    fn send_back(&mut self, fetched: &FetchedClaim) {
        self.batcher.hurry();
        let run = &fetched.claim.run;
        let outcome = |(position, entry)| match fetched.record(position) {
            Some(_) => (position, Outcome::Returned),
            None => (position, Outcome::Missing { revision: run.payload(entry).revision }),
        };
        self.session.add_outcomes(&fetched.claim, run.entries.iter().enumerate().map(outcome));
    }

    fn report_outage(&mut self, admission: Admission) {
        if admission == Admission::Everything && !self.handler_is_down {
            return;
        }
        let problem = self.local.outage().map(|error| {
            let message = format!("the handler fails every call, most recently with: {error}");
            let remedy = "bring the handler back; the worker probes it every few seconds and then resumes by itself";
            Problem::new(Code::HandlerDown, self.store.now(), message, remedy)
        });
        match (std::mem::replace(&mut self.handler_is_down, problem.is_some()), &problem) {
            (false, Some(problem)) => warn!("{}; backing off", problem.message),
            (true, None) => info!("the {} handler is back", self.queue.handler.name()),
            _ => {}
        }
        self.presence.report(&[Code::HandlerDown], Vec::from_iter(problem));
    }
}

impl Lease {
    /// A little before Redis may revoke the claims.
    fn end(&self) -> Instant {
        self.renewed + self.length - self.length / 8
    }

    fn cancel_calls(&mut self) {
        std::mem::replace(&mut self.void, self.abort.child_token()).cancel();
        self.ordered = false;
    }

    /// Waits for one try at Redis, and a pause if it fails. Under `order`, another worker is about
    /// to get the keys when the lease ends, so the calls are cancelled then.
    async fn guard<T>(
        &mut self,
        redis: &Dependency,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        let mut attempt = std::pin::pin!(redis.attempt(request));
        if self.ordered {
            match tokio::time::timeout_at(self.end(), &mut attempt).await {
                Ok(answer) => return answer,
                Err(_) => self.cancel_calls(),
            }
        }
        attempt.await
    }
}

async fn await_work(store: Store) {
    // The call that follows meets the same error, and reports it.
    if store.await_work(store.idle_interval()).await.is_err() {
        sleep(Dependency::RETRY_PAUSE).await;
    }
}

fn log_failure((since, count): &mut (Instant, u32), message: &Message, error: &str, now: Instant) {
    if now >= *since + Duration::from_secs(1) {
        (*since, *count) = (now, 0);
    }
    *count += 1;
    if *count <= LOGGED {
        let traceparent = message.traceparent();
        let trace_id = traceparent.as_deref().and_then(|header| header.split('-').nth(1));
        warn!(
            attempt = message.attempt(),
            trace_id,
            "{}/{} failed: {error:?}",
            message.source(),
            message.record().position()
        );
    }
}
