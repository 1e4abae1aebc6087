//! The `http` handler, which sends a request for each message, or for several if `batch` is set.
//!
//! Most of this file is about requests that get no clear response. Such a call is unsettled: the
//! server may still be working on it, so the engine holds back later messages of the same key.

mod batch;
mod client;
mod cloudevents;
mod replies;
mod request;
mod response;
mod target;
mod unanswered;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending};
use offramp_config::{Error, OnTombstone, Queue};
use offramp_core::{Delivery, Outcome};
use offramp_runtime::CancellationToken;
use reqwest::{Client, Request, Response, StatusCode};

use self::batch::SizeLimit;
pub use self::client::reach_http;
use self::response::Meaning;
use self::target::Target;
use super::record_headers::RecordHeaders;
use crate::engine::{LateResponse, SlotHandler};
use crate::message::Message;

/// The server's address, the clients and the settings, shared by all of a worker's slots.
pub(super) struct Endpoint {
    client: Client,
    /// A client that opens a new connection for each request.
    unpooled: Client,
    target: Target,
    /// Set if tombstones are sent in another way than other messages.
    tombstone_target: Option<Target>,
    skips_tombstones: bool,
    record_headers: RecordHeaders,
    cloudevents: bool,
    batch: usize,
    size_limit: SizeLimit,
    /// Whether a message that may have been handled may be sent again. False under at-most-once.
    may_repeat: bool,
    /// Whether the last probe found the server closing every connection unasked.
    was_closing_connections: AtomicBool,
    stop: CancellationToken,
}

pub(super) struct HttpHandler {
    endpoint: Arc<Endpoint>,
    buffer: BytesMut,
    /// The request in flight. It is stored here so that the connection stays open, and a late
    /// response can still be read, when the engine drops the call.
    in_flight: Option<BoxFuture<'static, RequestResult>>,
    /// Set to tell the request in flight that the engine has dropped its call.
    is_dropped: Arc<AtomicBool>,
    /// Whether the last call ended without proof that the server has finished with it.
    is_unsettled: bool,
}

/// The outcomes of one request, and whether the server is known to have finished with it.
struct RequestResult {
    outcomes: Vec<Outcome>,
    is_settled: bool,
}

impl Endpoint {
    pub fn new(
        queue: &Queue,
        settings: &offramp_config::Http,
        stop: &CancellationToken,
    ) -> Result<Self, Error> {
        let target = Target::new(settings)?;
        let tombstone_target = match &settings.on_tombstone {
            Some(OnTombstone::Instead(instead)) => Some(target.for_tombstones(instead, settings)?),
            _ => None,
        };
        // Connecting must time out before the call does, since that would spend an attempt.
        let builder =
            || Client::builder().connect_timeout(client::CONNECT_TIMEOUT.min(queue.timeout / 2));
        Ok(Self {
            client: client::build(settings, &target.url, builder())?,
            unpooled: client::build(settings, &target.url, builder().pool_max_idle_per_host(0))?,
            target,
            tombstone_target,
            skips_tombstones: matches!(settings.on_tombstone, Some(OnTombstone::Skip(_))),
            record_headers: RecordHeaders(settings.record_headers.clone()),
            cloudevents: settings.cloudevents,
            batch: settings.batch,
            size_limit: SizeLimit::default(),
            may_repeat: queue.delivery != Delivery::AtMostOnce,
            was_closing_connections: AtomicBool::new(false),
            stop: stop.clone(),
        })
    }

    fn target_of(&self, message: &Message) -> &Target {
        self.tombstone_target.as_ref().filter(|_| message.value().is_none()).unwrap_or(&self.target)
    }

    fn request(&self, messages: &[Message], buffer: &mut BytesMut) -> Result<Request, String> {
        match messages {
            [message] if self.batch == 1 => request::for_message(self, message, buffer),
            _ => Ok(self.target.request(&messages[0], batch::body(messages, &self.record_headers))),
        }
    }

    /// Sends the request, and resends it once if a reused connection failed. `is_dropped` is set
    /// when the slot has moved on, after which nothing more may be sent.
    async fn call(
        self: Arc<Self>,
        request: Request,
        messages: Vec<Message>,
        is_dropped: Arc<AtomicBool>,
    ) -> RequestResult {
        let (sent, was_reused) = client::send(&self.client, request).await;
        let first_error = match sent {
            Ok(response) => return self.handle_response(response, &messages).await,
            Err(error) => error,
        };
        let may_resend = was_reused && self.may_repeat && !is_dropped.load(Ordering::Relaxed);
        if !may_resend || unanswered::was_not_sent(&first_error) {
            return self.handle_no_response(first_error, messages.len()).await;
        }
        // The server may have closed the idle connection just as the request went out. Trying a new
        // connection tells that apart from a real failure.
        let request = self.request(&messages, &mut BytesMut::new()).expect("it was built before");
        let mut result = match self.unpooled.execute(request).await {
            Ok(response) => self.handle_response(response, &messages).await,
            Err(error) => self.handle_no_response(error, messages.len()).await,
        };
        // If the server is gone now, the first request may have crashed it, so the message must not
        // count as never delivered.
        if let Outcome::Unreached { .. } = result.outcomes[0] {
            result
                .outcomes
                .fill(Outcome::Busy { after: None, error: client::describe(first_error) });
        }
        RequestResult { is_settled: false, ..result }
    }

    async fn handle_response(&self, response: Response, messages: &[Message]) -> RequestResult {
        let (status, meaning) =
            (response.status(), self.target_of(&messages[0]).statuses.meaning(&response));
        if self.was_closing_connections.load(Ordering::Relaxed) {
            self.was_closing_connections.store(false, Ordering::Relaxed);
        }
        let outcome = if self.batch > 1 && status.is_success() && meaning == Meaning::Done {
            let after = response::requested_delay(&response);
            let ids = Vec::from_iter(messages.iter().map(Message::id));
            match batch::read_body(response).await {
                Ok(body) => {
                    return RequestResult {
                        outcomes: replies::outcomes(&body, &ids, after),
                        is_settled: true,
                    };
                }
                // The body is incomplete, so the server may still be working on the messages.
                Err(error) => {
                    return RequestResult::for_all(
                        Outcome::Retry { after, error },
                        ids.len(),
                        false,
                    );
                }
            }
        } else if status == StatusCode::PAYLOAD_TOO_LARGE && messages.len() > 1 {
            self.size_limit.lower_below(messages);
            Outcome::Returned
        } else {
            response::to_outcome(response, meaning).await
        };
        RequestResult::for_all(outcome, messages.len(), status != StatusCode::GATEWAY_TIMEOUT)
    }

    async fn handle_no_response(&self, error: reqwest::Error, count: usize) -> RequestResult {
        let was_not_sent = unanswered::was_not_sent(&error);
        let (mut is_unreached, mut is_settled) = (was_not_sent, was_not_sent);
        if !was_not_sent && self.may_repeat {
            is_settled = unanswered::closes_every_connection(&self.target.url).await;
            // The previous probe counts too, because the server may have recovered between this
            // request and this probe.
            is_unreached =
                self.was_closing_connections.swap(is_settled, Ordering::Relaxed) || is_settled;
        }
        let (was_reset, error) = (unanswered::was_reset(&error), client::describe(error));
        let outcome = if is_unreached {
            Outcome::Unreached { error }
        } else if self.stop.is_cancelled() {
            // The server was probably stopped together with the worker, so spend no attempt.
            Outcome::Cancelled
        } else if was_reset && self.may_repeat {
            Outcome::Busy { after: None, error }
        } else {
            Outcome::Retry { after: None, error }
        };
        RequestResult::for_all(outcome, count, is_settled)
    }
}

impl RequestResult {
    fn for_all(outcome: Outcome, count: usize, is_settled: bool) -> Self {
        Self { outcomes: vec![outcome; count], is_settled }
    }
}

impl HttpHandler {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            endpoint,
            buffer: BytesMut::new(),
            in_flight: None,
            is_dropped: Arc::default(),
            is_unsettled: false,
        }
    }
}

impl SlotHandler for HttpHandler {
    fn max_call_size(&self) -> usize {
        self.endpoint.batch
    }

    fn outcome_without_call(&self, message: &Message) -> Option<Outcome> {
        if self.endpoint.skips_tombstones && message.value().is_none() {
            return Some(Outcome::Done);
        }
        self.endpoint.target_of(message).refusal(message).map(|error| Outcome::Reject { error })
    }

    fn select_for_call(&self, messages: &[Message]) -> Option<Range<usize>> {
        self.endpoint.size_limit.count_that_fits(messages).map(|count| 0..count)
    }

    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        let request = match self.endpoint.request(messages, &mut self.buffer) {
            Ok(request) => request,
            Err(error) => return outcomes.extend(vec![Outcome::Reject { error }; messages.len()]),
        };
        let call = self.endpoint.clone().call(request, messages.to_vec(), self.is_dropped.clone());
        let result = self.in_flight.insert(call.boxed()).await;
        (self.in_flight, self.is_unsettled) = (None, !result.is_settled);
        outcomes.extend(result.outcomes);
    }

    fn take_unsettled(&mut self) -> Option<LateResponse> {
        let done = |RequestResult { outcomes, is_settled }| {
            is_settled.then(|| outcomes.iter().map(|outcome| *outcome == Outcome::Done).collect())
        };
        match self.in_flight.take() {
            Some(call) => {
                std::mem::take(&mut self.is_dropped).store(true, Ordering::Relaxed);
                Some(call.map(done).boxed())
            }
            None => std::mem::take(&mut self.is_unsettled).then(|| pending().boxed()),
        }
    }
}
