//! What a response's status and headers mean for its messages.

use std::time::Duration;

use offramp_core::Outcome;
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

use crate::handlers::tail::Tail;

/// How much of a response's body is read.
const BODY_LIMIT: usize = 1 << 20;

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name).and_then(|value| value.to_str().ok()).map(str::trim)
}

pub(super) fn rejects(response: &Response) -> bool {
    header(response, "offramp-outcome")
        .is_some_and(|outcome| outcome.eq_ignore_ascii_case("reject"))
}

pub(super) fn wait_asked(response: &Response) -> Option<Duration> {
    header(response, RETRY_AFTER.as_str()).and_then(retry_after)
}

pub(super) async fn judge(mut response: Response, may_repeat: bool) -> Outcome {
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
        StatusCode::TOO_MANY_REQUESTS => Outcome::Busy { after, error: error() },
        // A proxy also sends this when it has lost the handler's answer.
        StatusCode::SERVICE_UNAVAILABLE if may_repeat => Outcome::Busy { after, error: error() },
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
