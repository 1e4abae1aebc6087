//! The demo's HTTP handler. It pretends to send mail, and prints what Offramp delivers to it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use offramp_admin::count;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::mail::{Mail, MailKind, NOISY_SHOP};
use super::printer::{DemoPrinter, EventTag, time};
use crate::output::printable;

const SENDING_TAKES: Duration = Duration::from_millis(50);
/// How many attempts at an invoice fail, to show retries.
const FAILURES: u32 = 2;

pub struct Mailer {
    printer: DemoPrinter,
    sent: watch::Sender<u64>,
    /// The noisy shop's newsletters that Kafka has confirmed, and those that have reached the handler.
    pub newsletters_produced: AtomicU64,
    newsletters_seen: AtomicU64,
}

impl Mailer {
    pub fn new(printer: DemoPrinter) -> Self {
        let (sent, newsletters_produced, newsletters_seen) = Default::default();
        Self { printer, sent, newsletters_produced, newsletters_seen }
    }

    pub fn sent(&self) -> u64 {
        *self.sent.borrow()
    }

    /// Waits until so many mails are sent in all.
    pub async fn await_sent(&self, count: u64) {
        // This cannot fail, because the sender lives as long as `self`.
        let _ = self.sent.subscribe().wait_for(|&sent| sent >= count).await;
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> std::io::Result<()> {
        axum::serve(listener, Router::new().route("/send", post(send)).with_state(self)).await
    }

    /// Prints what is notable about a mail, and returns an error response if the mail is to fail.
    fn refuse(&self, mail: &Mail, shop: &str, attempt: u32, place: &str) -> Option<Response> {
        let (printer, age, to) = (&self.printer, time(mail.age()), printable(&mail.to));
        let passed = || {
            let produced = self.newsletters_produced.load(Relaxed);
            count(produced.saturating_sub(self.newsletters_seen.load(Relaxed)))
        };
        match mail.kind {
            _ if !to.contains('@') => {
                printer.event(
                    EventTag::Failed,
                    format!("{place}: the handler rejects the address {to:?}"),
                );
                let outcome = [("Offramp-Outcome", "reject")];
                return Some((StatusCode::BAD_REQUEST, outcome, "no such address").into_response());
            }
            MailKind::Invoice if attempt <= FAILURES => {
                let text = format!("{place}: attempt {attempt} of the invoice fails with HTTP 500");
                printer.event(EventTag::Failed, text);
                return Some((StatusCode::INTERNAL_SERVER_ERROR, "mailbox locked").into_response());
            }
            MailKind::Invoice => {
                let text =
                    format!("{place}: attempt {attempt} of the invoice succeeds, after {age}");
                printer.event(EventTag::Retry, text);
            }
            MailKind::Reminder => {
                printer
                    .event(EventTag::Delay, format!("{place}: the reminder arrives after {age}"));
            }
            MailKind::PasswordReset => {
                let passed = passed();
                let text =
                    format!("{place}: arrives after {age}, ahead of {passed} older newsletters");
                printer.event(EventTag::Urgent, text);
            }
            MailKind::Newsletter if shop != NOISY_SHOP => {
                let passed = passed();
                let text =
                    format!("{shop}'s arrives after {age}, before {passed} of {NOISY_SHOP}'s");
                printer.event(EventTag::Tenant, text);
            }
            MailKind::Newsletter if attempt == 1 => _ = self.newsletters_seen.fetch_add(1, Relaxed),
            MailKind::Newsletter | MailKind::Receipt | MailKind::Welcome => {}
        }
        None
    }
}

async fn send(State(mailer): State<Arc<Mailer>>, headers: HeaderMap, body: Bytes) -> Response {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("?");
    let place = ["offramp-topic", "offramp-partition", "offramp-offset"].map(header).join("/");
    match serde_json::from_slice::<Mail>(&body) {
        Ok(mail) => {
            let attempt = header("offramp-attempt").parse().unwrap_or(1);
            if let Some(refusal) = mailer.refuse(&mail, header("offramp-tenant"), attempt, &place) {
                return refusal;
            }
        }
        // A body that is no `Mail` comes from a user who is trying `offramp produce`.
        Err(_) => {
            let text = printable(&String::from_utf8_lossy(&body[..body.len().min(40)]));
            mailer.printer.event(EventTag::Yours, format!("{place}: the handler got {text}"));
        }
    }
    tokio::time::sleep(SENDING_TAKES).await;
    mailer.sent.send_modify(|sent| *sent += 1);
    StatusCode::OK.into_response()
}
