//! Parses the times that flags such as `--since` and `--to-time` take.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use offramp_config::parse_duration;

/// Smaller numbers are refused. As milliseconds they would mean 1973 or earlier, so the user
/// probably meant seconds or a year.
const EARLIEST_MILLIS: i64 = 100_000_000_000;

pub fn parse(text: &str) -> Result<Timestamp, &'static str> {
    read(text.trim(), Timestamp::now()).ok_or(
        "write a time such as 2030-01-31T09:00:00Z, a date, milliseconds since 1970, or how long \
         ago, such as 2h",
    )
}

fn read(text: &str, now: Timestamp) -> Option<Timestamp> {
    if let Ok(millis) = text.parse::<i64>() {
        let is_millis = millis == 0 || millis >= EARLIEST_MILLIS;
        return Timestamp::from_millisecond(millis).ok().filter(|_| is_millis);
    }
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let ago = || now.checked_sub(parse_duration(text.trim_end_matches("ago").trim()).ok()?).ok();
    text.parse().ok().or_else(in_utc).or_else(ago)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_every_form_but_seconds() {
        let now: Timestamp = "2030-01-31T02:00:00Z".parse().unwrap();
        let midnight = "2030-01-31T00:00:00Z".parse().ok();
        for text in ["2030-01-31T01:00:00+01:00", "2030-01-31", "1896048000000", "2h", "2h ago"] {
            assert_eq!(read(text, now), midnight, "{text}");
        }
        for text in ["1896048000", "yesterday", "", "-5"] {
            assert_eq!(read(text, now), None, "{text}");
        }
    }
}
