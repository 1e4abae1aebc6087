//! Formats numbers for people, as in the autoscaler's reasons and `offramp status`.

/// Writes a number with thousands separators: 1234567 becomes "1,234,567".
pub fn count(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", count(thousands), number % 1000),
    }
}
