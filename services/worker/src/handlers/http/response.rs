//! Maps the status and headers of a response to the `http` handler to an outcome.

use std::time::Duration;

use offramp_core::Outcome;
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

use crate::handlers::output_excerpt::OutputExcerpt;

/// At most this much of a response's body is read.
const BODY_LIMIT: usize = 1 << 20;

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name).and_then(|value| value.to_str().ok()).map(str::trim)
}

pub(super) fn rejects(response: &Response) -> bool {
    header(response, "offramp-outcome")
        .is_some_and(|outcome| outcome.eq_ignore_ascii_case("reject"))
}

pub(super) fn requested_delay(response: &Response) -> Option<Duration> {
    header(response, RETRY_AFTER.as_str()).and_then(retry_after)
}

pub(super) async fn to_outcome(mut response: Response, may_repeat: bool) -> Outcome {
    let (status, rejects, after) =
        (response.status(), rejects(&response), requested_delay(&response));
    // Reading the body to its end lets the connection be used again.
    let (mut excerpt, mut read) = (OutputExcerpt::default(), 0);
    while read < BODY_LIMIT
        && let Ok(Some(chunk)) = response.chunk().await
    {
        read += chunk.len();
        if rejects || !status.is_success() {
            excerpt.push(&chunk);
        }
    }
    let error = || excerpt.append_to(format_args!("HTTP {}", status.as_u16()));
    match status {
        _ if rejects => Outcome::Reject { error: error() },
        _ if status.is_success() => Outcome::Done,
        StatusCode::TOO_MANY_REQUESTS => Outcome::Busy { after, error: error() },
        // A proxy also sends 503 when it has lost the handler's response, so this counts as busy
        // only if the message may be delivered twice.
        StatusCode::SERVICE_UNAVAILABLE if may_repeat => Outcome::Busy { after, error: error() },
        _ => Outcome::Retry { after, error: error() },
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
