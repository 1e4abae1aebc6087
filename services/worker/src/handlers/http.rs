//! `http`: a POST for each message, or with `batch` for several.

mod batch;
mod client;
mod replies;
mod request;
mod response;
mod unanswered;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending};
use offramp_config::{Error, Queue};
use offramp_core::{Delivery, Outcome};
use offramp_runtime::CancellationToken;
use reqwest::header::{CONTENT_LENGTH, HeaderMap};
use reqwest::{Client, Method, Request, Response, StatusCode, Url};

use self::batch::SizeLimit;
pub use self::client::reach_http;
use crate::engine::{Handler, LateAnswer};
use crate::message::Message;

/// What a worker's slots have in common.
pub(super) struct Endpoint {
    client: Client,
    /// Opens a connection for each request.
    unpooled: Client,
    url: Url,
    headers: HeaderMap,
    batch: usize,
    size_limit: SizeLimit,
    /// A message that may have been handled may be sent again.
    may_repeat: bool,
    /// The server was last seen to close every connection.
    was_hanging_up: AtomicBool,
    stop: CancellationToken,
}

pub(super) struct Http {
    endpoint: Arc<Endpoint>,
    buffer: BytesMut,
    /// Kept here, so that the connection stays open when the call is dropped.
    open: Option<BoxFuture<'static, Answer>>,
    /// Tells the open call that it was dropped.
    given_up: Arc<AtomicBool>,
    /// The last call has ended without showing that the server is through with it.
    is_unsettled: bool,
}

struct Answer {
    outcomes: Vec<Outcome>,
    is_settled: bool,
}

impl Endpoint {
    pub fn new(
        queue: &Queue,
        settings: &offramp_config::Http,
        stop: &CancellationToken,
    ) -> Result<Self, Error> {
        let (url, headers) = client::target(settings)?;
        // Sooner than the call's time-out, which would spend an attempt.
        let builder =
            || Client::builder().connect_timeout(client::CONNECT_TIMEOUT.min(queue.timeout / 2));
        Ok(Self {
            client: client::build(settings, &url, builder())?,
            unpooled: client::build(settings, &url, builder().pool_max_idle_per_host(0))?,
            url,
            headers,
            batch: settings.batch,
            size_limit: SizeLimit::default(),
            may_repeat: queue.delivery != Delivery::AtMostOnce,
            was_hanging_up: AtomicBool::new(false),
            stop: stop.clone(),
        })
    }

    fn post(&self, body: Bytes) -> Request {
        let mut request = Request::new(Method::POST, self.url.clone());
        request.headers_mut().clone_from(&self.headers);
        // Without it, which is how an empty body would be sent, some servers answer 411.
        if body.is_empty() {
            request.headers_mut().insert(CONTENT_LENGTH, 0.into());
        }
        *request.body_mut() = Some(body.into());
        request
    }

    fn request(&self, messages: &[Message], buffer: &mut BytesMut) -> Request {
        match messages {
            [message] if self.batch == 1 => request::of_message(self, message, buffer),
            _ => self.post(batch::body(messages)),
        }
    }

    /// `given_up` is set once the slot has gone on. From then on nothing more may be sent.
    async fn call(
        self: Arc<Self>,
        request: Request,
        messages: Vec<Message>,
        given_up: Arc<AtomicBool>,
    ) -> Answer {
        let (sent, was_reused) = client::send(&self.client, request).await;
        let lost = match sent {
            Ok(response) => return self.answered(response, &messages).await,
            Err(error) => error,
        };
        let may_resend = was_reused && self.may_repeat && !given_up.load(Ordering::Relaxed);
        if !may_resend || unanswered::was_not_sent(&lost) {
            return self.unanswered(lost, messages.len()).await;
        }
        // The server may have closed the idle connection just then. A new one tells.
        let again = self.unpooled.execute(self.request(&messages, &mut BytesMut::new())).await;
        let mut answer = match again {
            Ok(response) => self.answered(response, &messages).await,
            Err(error) => self.unanswered(error, messages.len()).await,
        };
        // If the server is gone, this message may be what has crashed it.
        if let Outcome::Unreached { .. } = answer.outcomes[0] {
            answer.outcomes.fill(Outcome::Busy { after: None, error: client::describe(lost) });
        }
        Answer { is_settled: false, ..answer }
    }

    async fn answered(&self, response: Response, messages: &[Message]) -> Answer {
        let status = response.status();
        if self.was_hanging_up.load(Ordering::Relaxed) {
            self.was_hanging_up.store(false, Ordering::Relaxed);
        }
        let outcome = if self.batch > 1 && status.is_success() && !response::rejects(&response) {
            let after = response::wait_asked(&response);
            let ids = Vec::from_iter(messages.iter().map(Message::id));
            match batch::read_body(response).await {
                Ok(body) => {
                    return Answer {
                        outcomes: replies::outcomes(&body, &ids, after),
                        is_settled: true,
                    };
                }
                // The server may still be working through the batch.
                Err(error) => {
                    return Answer::of_all(Outcome::Retry { after, error }, ids.len(), false);
                }
            }
        } else if status == StatusCode::PAYLOAD_TOO_LARGE && messages.len() > 1 {
            self.size_limit.lower_below(messages);
            Outcome::Returned
        } else {
            response::judge(response, self.may_repeat).await
        };
        Answer::of_all(outcome, messages.len(), status != StatusCode::GATEWAY_TIMEOUT)
    }

    async fn unanswered(&self, error: reqwest::Error, count: usize) -> Answer {
        let was_not_sent = unanswered::was_not_sent(&error);
        let (mut is_unreached, mut is_settled) = (was_not_sent, was_not_sent);
        if !was_not_sent && self.may_repeat {
            is_settled = unanswered::hangs_up_on_everyone(&self.url).await;
            // It may have recovered between the request and that look.
            is_unreached = self.was_hanging_up.swap(is_settled, Ordering::Relaxed) || is_settled;
        }
        let (was_reset, error) = (unanswered::was_reset(&error), client::describe(error));
        let outcome = if is_unreached {
            Outcome::Unreached { error }
        } else if self.stop.is_cancelled() {
            // The server was probably stopped together with the worker.
            Outcome::Cancelled
        } else if was_reset && self.may_repeat {
            Outcome::Busy { after: None, error }
        } else {
            Outcome::Retry { after: None, error }
        };
        Answer::of_all(outcome, count, is_settled)
    }
}

impl Answer {
    fn of_all(outcome: Outcome, count: usize, is_settled: bool) -> Self {
        Self { outcomes: vec![outcome; count], is_settled }
    }
}

impl Http {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            endpoint,
            buffer: BytesMut::new(),
            open: None,
            given_up: Arc::default(),
            is_unsettled: false,
        }
    }
}

impl Handler for Http {
    fn batch(&self) -> usize {
        self.endpoint.batch
    }

    fn narrow(&self, messages: &[Message]) -> Option<Range<usize>> {
        self.endpoint.size_limit.fitting(messages).map(|count| 0..count)
    }

    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        let request = self.endpoint.request(messages, &mut self.buffer);
        let call = self.endpoint.clone().call(request, messages.to_vec(), self.given_up.clone());
        let answer = self.open.insert(call.boxed()).await;
        (self.open, self.is_unsettled) = (None, !answer.is_settled);
        outcomes.extend(answer.outcomes);
    }

    fn take_unsettled(&mut self) -> Option<LateAnswer> {
        let done = |Answer { outcomes, is_settled }| {
            is_settled.then(|| outcomes.iter().map(|outcome| *outcome == Outcome::Done).collect())
        };
        match self.open.take() {
            Some(call) => {
                std::mem::take(&mut self.given_up).store(true, Ordering::Relaxed);
                Some(call.map(done).boxed())
            }
            None => std::mem::take(&mut self.is_unsettled).then(|| pending().boxed()),
        }
    }
}
