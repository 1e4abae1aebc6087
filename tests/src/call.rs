//! What the test's HTTP handler receives, and what it answers.

use std::time::{Duration, Instant, SystemTime};

use axum::body::Bytes;
use axum::http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use tokio::sync::watch;

/// One request.
#[derive(Clone, Debug)]
pub struct Call {
    pub method: Method,
    pub path: String,
    pub query: Option<String>,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub started: Instant,
    /// The start by the wall clock, which due times refer to.
    pub time: SystemTime,
    /// When it was answered or the caller hung up; `None` while it is open.
    pub ended: Option<Instant>,
    /// `None` while it is open, and if the caller hung up.
    pub status: Option<u16>,
}

impl Call {
    /// The number of a [`Record::numbered`](crate::Record::numbered).
    #[track_caller]
    pub fn number(&self) -> u64 {
        parse_number(&self.body)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().expect("headers are ASCII"))
    }

    pub fn id(&self) -> &str {
        self.required("idempotency-key")
    }

    pub fn topic(&self) -> &str {
        self.required("offramp-topic")
    }

    pub fn partition(&self) -> i32 {
        self.required("offramp-partition").parse().unwrap()
    }

    pub fn offset(&self) -> i64 {
        self.required("offramp-offset").parse().unwrap()
    }

    pub fn attempt(&self) -> u32 {
        self.required("offramp-attempt").parse().unwrap()
    }

    pub fn priority(&self) -> &str {
        self.required("offramp-priority")
    }

    pub fn key(&self) -> Option<Vec<u8>> {
        self.header("offramp-key").map(|key| percent_decode_str(key).collect())
    }

    /// The record's own headers, decoded. A null value reads as an empty one.
    pub fn record_headers(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect();
        let pairs = self.header("offramp-headers").unwrap_or_default().split_terminator('&');
        pairs
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
            .map(|(name, value)| (decode(name), decode(value)))
            .collect()
    }

    pub fn succeeded(&self) -> bool {
        matches!(self.status, Some(200..300))
    }

    pub fn is_open(&self) -> bool {
        self.ended.is_none()
    }

    /// Whether the caller hung up before the answer.
    pub fn was_cancelled(&self) -> bool {
        self.ended.is_some() && self.status.is_none()
    }

    fn required(&self, name: &str) -> &str {
        self.header(name).unwrap_or_else(|| panic!("the request has no header {name}"))
    }
}

#[track_caller]
pub(crate) fn parse_number(value: &[u8]) -> u64 {
    let text = String::from_utf8_lossy(value.split(|&byte| byte == b' ').next().unwrap_or(value));
    text.parse().unwrap_or_else(|_| panic!("{text:?} is not a numbered message"))
}

/// The answer to one request.
#[derive(Clone)]
pub struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: String,
    pub(crate) delay: Duration,
    pub(crate) gate: Option<Gate>,
}

impl Reply {
    pub fn ok() -> Self {
        Self::status(200)
    }

    pub fn status(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: String::new(), delay: Duration::ZERO, gate: None }
    }

    /// 500 if `fails`, or else 200.
    pub fn fail_if(fails: bool) -> Self {
        Self::status(if fails { 500 } else { 200 })
    }

    pub fn reject() -> Self {
        Self::status(422).header("Offramp-Outcome", "reject")
    }

    pub fn code(&self) -> u16 {
        self.status
    }

    pub fn rejects(&self) -> bool {
        self.headers.iter().any(|(name, value)| name == "Offramp-Outcome" && value == "reject")
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn body(self, body: impl Into<String>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Takes so long to answer.
    pub fn after_ms(self, milliseconds: u64) -> Self {
        Self { delay: Duration::from_millis(milliseconds), ..self }
    }

    /// Keeps the request open until the gate opens.
    pub fn held_by(self, gate: &Gate) -> Self {
        Self { gate: Some(gate.clone()), ..self }
    }
}

/// Holds requests open. It starts closed.
#[derive(Clone, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub fn is_open(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn pass(&self) {
        self.0.subscribe().wait_for(|&is_open| is_open).await.expect("`self` is a sender");
    }
}
