//! Parses durations, sizes and rates, and refuses any that could mean two things.

use std::fmt::Write;
use std::time::Duration;

use crate::Error;

const DAY: u64 = 86_400;
const LONGEST: Duration = Duration::from_secs(3650 * DAY);

/// Reads `90s`, `1h30m`, `1.5h`, `5 minutes` or `PT5M`.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    duration(text).map_err(Error::new)
}

/// Writes a duration so that [`parse_duration`] reads it back, to the millisecond: `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    let units = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
    let mut left = duration.as_millis();
    let mut text = String::new();
    for (unit, millis) in units {
        if left >= millis {
            let _ = write!(text, "{}{unit}", left / millis);
            left %= millis;
        }
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let unreadable = || format!("{text:?} is not a duration; write it like 500ms, 90s or 1h30m");
    refuse_comma(text)?;
    let total = match split_number(text) {
        Some((0.0, "")) => Duration::ZERO,
        Some((_, "")) => return Err(format!("{text} has no unit; write {text}s or {text}ms")),
        Some((n, "M")) => return Err(format!("{text:?} may be minutes or months; write {n}m")),
        Some(_) => sum_of_parts(text).ok_or_else(unreadable)?,
        None if text.starts_with(['P', 'p']) => iso_8601(text).ok_or_else(unreadable)?,
        None => return Err(unreadable()),
    };
    if total > LONGEST {
        return Err(format!("{text:?} is too long; the most is {}", format_duration(LONGEST)));
    }
    Ok(total)
}

fn sum_of_parts(mut rest: &str) -> Option<Duration> {
    let mut total = Duration::ZERO;
    while !rest.is_empty() {
        let (number, after) = split_number(rest)?;
        let end = after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len());
        let nanos = (number * unit(&after[..end])?.as_nanos() as f64).round();
        total = total.saturating_add(Duration::from_nanos(nanos as u64));
        rest = after[end..].trim_start_matches(|c: char| c.is_whitespace() || c == ',');
    }
    Some(total)
}

fn iso_8601(text: &str) -> Option<Duration> {
    let span: jiff::Span = text.parse().ok()?;
    span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

fn unit(name: &str) -> Option<Duration> {
    Some(match name.to_lowercase().as_str() {
        "us" | "µs" | "μs" | "microsecond" | "microseconds" => Duration::from_micros(1),
        "ms" | "msec" | "millis" | "millisecond" | "milliseconds" => Duration::from_millis(1),
        "s" | "sec" | "secs" | "second" | "seconds" => Duration::from_secs(1),
        "m" | "min" | "mins" | "minute" | "minutes" => Duration::from_secs(60),
        "h" | "hr" | "hrs" | "hour" | "hours" => Duration::from_secs(3600),
        "d" | "day" | "days" => Duration::from_secs(DAY),
        "w" | "week" | "weeks" => Duration::from_secs(7 * DAY),
        _ => return None,
    })
}

/// Bytes, from `128MiB`, `128 MB` or `128Mi`.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    /// A bare number below this is more likely meant as mebibytes than as bytes.
    const SMALLEST_BARE_NUMBER: f64 = 65_536.0;
    let text = text.trim();
    let unreadable = || format!("{text:?} is not a size; write it like 512KiB, 128MiB or 1GB");
    refuse_comma(text)?;
    let (n, unit) = split_number(text).ok_or_else(unreadable)?;
    let unit = match unit.to_uppercase().as_str() {
        "" if n < SMALLEST_BARE_NUMBER => {
            return Err(format!("{text} has no unit; write {text}MiB"));
        }
        p @ ("K" | "M" | "G" | "T") => {
            return Err(format!("{text:?} may count in 1000s or 1024s; write {n}{p}B or {n}{p}iB"));
        }
        "BYTE" | "BYTES" => "B",
        _ => unit,
    };
    format!("{n}{unit}").parse::<bytesize::ByteSize>().map(|size| size.0).map_err(|_| unreadable())
}

/// Events per second, from `500/s`, `30 per minute` or `10/5s`.
pub(crate) fn rate(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let unreadable = || format!("{text:?} is not a rate; write it like 500/s, 30/min or 10/5s");
    refuse_comma(text)?;
    let (count, rest) = split_number(text).ok_or_else(unreadable)?;
    let period = match rest.to_lowercase().as_str() {
        "" => return Err(format!("{text} has no period; write {text}/s or {text}/min")),
        "rps" | "qps" => unit("s"),
        "rpm" => unit("m"),
        rest => (rest.strip_prefix('/').or_else(|| rest.strip_prefix("per")).map(str::trim))
            .and_then(|period| unit(period).or_else(|| duration(period).ok())),
    };
    let period = period.filter(|period| !period.is_zero()).ok_or_else(unreadable)?;
    let rate = count / period.as_secs_f64();
    if !(1.0 / (7 * DAY) as f64..=1e9).contains(&rate) {
        return Err("must be between 1/week and 1000000000/s; for no limit leave it out".to_owned());
    }
    Ok(rate)
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len());
    let number: f64 = text[..end].replace('_', "").parse().ok()?;
    Some((number, text[end..].trim_start()))
}

fn refuse_comma(text: &str) -> Result<(), String> {
    let between_digits = |w: &[u8]| w[0].is_ascii_digit() && w[1] == b',' && w[2].is_ascii_digit();
    if text.as_bytes().windows(3).any(between_digits) {
        return Err(format!(
            "the comma in {text:?} may mark decimals or thousands; write 1.5 or 1500"
        ));
    }
    Ok(())
}
