//! Maps the status and headers of a response to the `http` handler to an outcome.

use std::time::Duration;

use offramp_core::Outcome;
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

use crate::handlers::output_excerpt::OutputExcerpt;

/// At most this much of a response's body is read.
const BODY_LIMIT: usize = 1 << 20;

/// What a response says of its messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    Done,
    Busy,
    Reject,
    Retry,
}

/// The statuses that the configuration gives a meaning.
pub(super) struct Statuses(Vec<(u16, Meaning)>);

impl Statuses {
    pub fn new(settings: &offramp_config::Http) -> Self {
        let busy = settings.busy_statuses.iter().map(|&status| (status, Meaning::Busy));
        let reject = settings.reject_statuses.iter().map(|&status| (status, Meaning::Reject));
        let done = settings.done_statuses.iter().map(|&status| (status, Meaning::Done));
        Self(busy.chain(reject).chain(done).collect())
    }

    /// These go before the other lists.
    pub fn add_done(&mut self, statuses: &[u16]) {
        self.0.splice(..0, statuses.iter().map(|&status| (status, Meaning::Done)));
    }

    pub fn meaning(&self, response: &Response) -> Meaning {
        let status = response.status();
        match self.0.iter().find(|(listed, _)| status == *listed) {
            _ if rejects(response) => Meaning::Reject,
            Some(&(_, meaning)) => meaning,
            None if status.is_success() => Meaning::Done,
            None => Meaning::Retry,
        }
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name).and_then(|value| value.to_str().ok()).map(str::trim)
}

fn rejects(response: &Response) -> bool {
    header(response, "offramp-outcome")
        .is_some_and(|outcome| outcome.eq_ignore_ascii_case("reject"))
}

pub(super) fn requested_delay(response: &Response) -> Option<Duration> {
    header(response, RETRY_AFTER.as_str()).and_then(retry_after)
}

pub(super) async fn to_outcome(mut response: Response, meaning: Meaning) -> Outcome {
    let (status, after) = (response.status(), requested_delay(&response));
    // Reading the body to its end lets the connection be used again.
    let (mut excerpt, mut read) = (OutputExcerpt::default(), 0);
    while read < BODY_LIMIT
        && let Ok(Some(chunk)) = response.chunk().await
    {
        read += chunk.len();
        if meaning != Meaning::Done {
            excerpt.push(&chunk);
        }
    }
    let remedy = match status {
        StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE => {
            " (the headers are too large; list only those that you need in record_headers)"
        }
        _ => "",
    };
    let error = || excerpt.append_to(format_args!("HTTP {}{remedy}", status.as_u16()));
    match meaning {
        Meaning::Done => Outcome::Done,
        Meaning::Busy => Outcome::Busy { after, error: error() },
        Meaning::Reject => Outcome::Reject { error: error() },
        Meaning::Retry => Outcome::Retry { after, error: error() },
    }
}

/// Parses `Retry-After`, which is a number of seconds or a date.
fn retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.parse::<f64>() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let date = jiff::fmt::rfc2822::parse(value).ok()?.timestamp();
    Some(date.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
}
