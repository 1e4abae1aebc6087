//! `http`: a POST for each message.

mod batch;

use std::error::Error as _;
use std::fmt::{Display, Write};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use offramp_config::Error;
use offramp_core::Outcome;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Certificate, Client, Method, Request, Response, StatusCode, Url, redirect};

pub(super) use self::batch::Batches;
use super::tail::Tail;
use crate::engine::Handler;
use crate::message::Message;

/// All but the characters that are safe anywhere in a URL.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// About how long the values of a request's own headers are.
const HEADER_BYTES: usize = 512;
/// How much of a response's body is read.
const BODY_LIMIT: usize = 1 << 20;
/// A server that does not accept within this time counts as busy, which spends no attempt.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than the keep-alive of common servers, so that no request meets a closing connection.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub(super) struct Http {
    client: Client,
    url: Url,
    headers: HeaderMap,
    /// The values of a request's headers are parts of this, so that copying them allocates nothing.
    buffer: BytesMut,
}

impl Http {
    pub fn new(settings: &offramp_config::Http) -> Result<Self, Error> {
        Self::with(settings, Client::builder())
    }

    fn with(
        settings: &offramp_config::Http,
        builder: reqwest::ClientBuilder,
    ) -> Result<Self, Error> {
        offramp_runtime::install_tls_provider();
        let url = Url::parse(&settings.url.expose()?).map_err(|error| settings.url.error(error))?;
        let mut headers = HeaderMap::new();
        let content_type = HeaderValue::try_from(&settings.content_type);
        headers.insert(
            CONTENT_TYPE,
            content_type.map_err(|error| Error::new(format!("content_type: {error}")))?,
        );
        for (name, secret) in &settings.headers {
            let mut value =
                HeaderValue::try_from(secret.expose()?).map_err(|error| secret.error(error))?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|error| secret.error(error))?, value);
        }
        let mut builder = builder
            .redirect(redirect::Policy::none())
            // It retries only over HTTP/2, but would copy every request to be able to.
            .retry(reqwest::retry::never().max_retries_per_request(0))
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .user_agent(concat!("offramp/", env!("CARGO_PKG_VERSION")));
        if let Some(path) = &settings.ca_file {
            let unusable = |error: &dyn Display| {
                settings.url.error(format_args!("ca_file {}: {error}", path.display()))
            };
            let pem = std::fs::read(path).map_err(|error| unusable(&error))?;
            builder = builder.tls_certs_only(
                Certificate::from_pem_bundle(&pem).map_err(|error| unusable(&error))?,
            );
        } else if url.scheme() == "http" {
            // No need to load the system's certificates, which a slim image may lack.
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(|error| settings.url.error(describe(error)))?;
        // The builder turns a user and password in the URL into a header.
        let request = client
            .post(url)
            .headers(headers)
            .build()
            .map_err(|error| settings.url.error(describe(error)))?;
        let (url, headers) = (request.url().clone(), request.headers().clone());
        Ok(Self { client, url, headers, buffer: BytesMut::new() })
    }

    fn request(&mut self, message: &Message) -> Request {
        let (record, mut request) =
            (message.record(), Request::new(Method::POST, self.url.clone()));
        let (headers, buffer) = (request.headers_mut(), &mut self.buffer);
        headers.reserve(self.headers.len() + 11);
        headers.extend(self.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        buffer.reserve(HEADER_BYTES);
        let mut set = |name: HeaderName, value: &dyn Display| {
            write!(buffer, "{value}").expect("the buffer grows");
            if let Ok(value) = HeaderValue::from_maybe_shared(buffer.split().freeze()) {
                headers.append(name, value);
            }
        };
        // Checked as the program is compiled, not for each request.
        macro_rules! name {
            ($name:literal) => {{
                static NAME: HeaderName = HeaderName::from_static($name);
                NAME.clone()
            }};
        }
        set(name!("idempotency-key"), &message.id());
        set(name!("offramp-topic"), &message.topic());
        set(name!("offramp-partition"), &message.partition());
        set(name!("offramp-offset"), &record.offset);
        set(name!("offramp-timestamp"), &record.timestamp);
        set(name!("offramp-attempt"), &message.attempt());
        set(name!("offramp-priority"), &message.priority());
        if let Some(key) = record.key {
            set(name!("offramp-key"), &percent_encode(key, ESCAPED));
        }
        if record.value.is_none() {
            set(name!("offramp-tombstone"), &true);
        }
        if let Some(form) = Some(form(record.headers)).filter(|form| !form.is_empty()) {
            set(name!("offramp-headers"), &form);
        }
        if let Some(traceparent) = message.traceparent() {
            set(name!("traceparent"), &traceparent);
        }
        *request.body_mut() = Some(Bytes::copy_from_slice(record.value.unwrap_or_default()).into());
        request
    }
}

/// Connects as the handler would, TLS included, and hangs up before any request. The inner error
/// says why there was no connection.
pub async fn reach_http(settings: &offramp_config::Http) -> Result<Result<(), String>, Error> {
    const CONNECTED: &str = "connected, and hung up";
    let hang_up = tower::util::MapResultLayer::new(|connection: Result<_, tower::BoxError>| {
        connection.and(Err::<_, tower::BoxError>(CONNECTED.into()))
    });
    let http = Http::with(settings, Client::builder().connector_layer(hang_up))?;
    let ending = http.client.head(http.url).send().await.err().map(describe);
    Ok(ending.filter(|reason| !reason.ends_with(CONNECTED)).map_or(Ok(()), Err))
}

impl Handler for Http {
    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        for message in messages {
            let request = self.request(message);
            outcomes.push(match self.client.execute(request).await {
                Ok(response) => judge(response).await,
                Err(error) => unanswered(error),
            });
        }
    }
}

fn unanswered(error: reqwest::Error) -> Outcome {
    match error.is_connect() {
        true => Outcome::Busy { after: None, error: describe(error) },
        false => Outcome::Retry { after: None, error: describe(error) },
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name).and_then(|value| value.to_str().ok()).map(str::trim)
}

fn rejects(response: &Response) -> bool {
    header(response, "offramp-outcome")
        .is_some_and(|outcome| outcome.eq_ignore_ascii_case("reject"))
}

fn wait_asked(response: &Response) -> Option<Duration> {
    header(response, RETRY_AFTER.as_str()).and_then(retry_after)
}

async fn judge(mut response: Response) -> Outcome {
    let (status, rejects, after) = (response.status(), rejects(&response), wait_asked(&response));
    // Reading the body to its end lets the connection be used again.
    let (mut tail, mut read) = (Tail::default(), 0);
    while read < BODY_LIMIT
        && let Ok(Some(chunk)) = response.chunk().await
    {
        read += chunk.len();
        if rejects || !status.is_success() {
            tail.push(&chunk);
        }
    }
    let error = || tail.explain(format_args!("HTTP {}", status.as_u16()));
    match status {
        _ if rejects => Outcome::Reject { error: error() },
        _ if status.is_success() => Outcome::Done,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Outcome::Busy { after, error: error() }
        }
        _ => Outcome::Retry { after, error: error() },
    }
}

/// Seconds, or a date.
fn retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.parse::<f64>() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let date = jiff::fmt::rfc2822::parse(value).ok()?.timestamp();
    Some(date.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
}

/// A record's headers, form-encoded. A null value has no `=`.
fn form(headers: offramp_protocol::Headers<'_>) -> String {
    let mut form = String::new();
    for (n, (name, value)) in headers.enumerate() {
        form.extend((n > 0).then_some('&'));
        form.extend(form_urlencoded::byte_serialize(name));
        if let Some(value) = value {
            form.push('=');
            form.extend(form_urlencoded::byte_serialize(value));
        }
    }
    form
}

/// The first cause, and the server's address, but not the URL, which may hold a secret.
fn describe(error: reqwest::Error) -> String {
    let address = error
        .url()
        .and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?)));
    let what = if error.is_connect() { "no connection to" } else { "no answer from" };
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let cause = causes.last().map_or_else(|| error.to_string(), ToString::to_string);
    address.map_or(cause.clone(), |address| format!("{what} {address}: {cause}"))
}
