//! Figures and states, as people read them.

use std::time::Duration;

use offramp_core::{Explanation, Reason, Timestamp, Whereabouts};

/// A duration in its two largest units.
pub fn roughly(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let unit = match seconds {
        0 => return format!("{}ms", duration.as_millis()),
        1..3600 => 1,
        3600..86_400 => 60,
        _ => 3600,
    };
    offramp_config::format_duration(Duration::from_secs(seconds / unit * unit))
}

/// Where an unfinished message is, and why.
pub fn describe(message: &Explanation, is_claimed: bool, now: Timestamp) -> String {
    let (attempts, error) = (message.history.attempts, &message.history.error);
    let given_up = |reason| match reason {
        Reason::Invalid => format!("it is invalid: {error}"),
        Reason::Rejected => format!("it was rejected: {error}"),
        Reason::Exhausted | Reason::Crashed | Reason::Unknown => {
            format!("attempt {attempts} failed with {error}")
        }
    };
    match message.whereabouts {
        Whereabouts::Out if is_claimed => {
            format!("attempt {} is running", attempts.saturating_add(1))
        }
        Whereabouts::Out => {
            format!("ready at priority {}, and waiting for a worker", message.priority)
        }
        Whereabouts::Behind { offset, .. } if offset == message.offset => {
            "waiting for the calls that were open when Redis lost its state".to_owned()
        }
        Whereabouts::Behind { offset, parked: false } => {
            format!("waiting its key's turn, behind offset {offset}")
        }
        Whereabouts::Behind { offset, parked: true } => {
            format!("waiting behind offset {offset} of its key, which is parked")
        }
        Whereabouts::Due(due) if error.is_empty() => {
            format!("delayed; due in {}", roughly(due.since(now)))
        }
        Whereabouts::Due(due) if message.history.busy_at.is_some() => {
            format!("the handler was busy with {error}; next try in {}", roughly(due.since(now)))
        }
        Whereabouts::Due(due) => format!(
            "attempt {attempts} failed with {error}; next try in {}",
            roughly(due.since(now))
        ),
        Whereabouts::Paused => "paused, until the queue is resumed".to_owned(),
        Whereabouts::Held(reason) => format!("held for an operator: {}", given_up(reason)),
        Whereabouts::Dying(reason) => {
            format!("waiting for its dead letter to be written: {}", given_up(reason))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::count;

    #[test]
    fn figures_read_well() {
        assert_eq!([0, 999, 1000, 1_002_030].map(count), ["0", "999", "1,000", "1,002,030"]);
        let roughly = |millis| roughly(Duration::from_millis(millis));
        assert_eq!([40, 4900, 61_500, 3_725_000].map(roughly), ["40ms", "4s", "1m1s", "1h2m"]);
    }
}
