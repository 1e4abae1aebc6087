//! Reads a header's bytes. Producers write text, text in JSON's quotes, or binary numbers.

use std::borrow::Cow;

use serde_json::value::RawValue;

use crate::{Unreadable, Value};

/// The text that a header's value stands for.
#[inline]
pub fn header_text(bytes: &[u8]) -> Result<Cow<'_, str>, Unreadable> {
    Ok(read(bytes)?.into_text()?.unwrap_or_default())
}

#[inline]
pub(crate) fn read(bytes: &[u8]) -> Result<Value<'_>, Unreadable> {
    let text = str::from_utf8(bytes).ok();
    if let Some(number) = big_endian(bytes)
        && !text.is_some_and(is_printable)
    {
        return Ok(Value::Json(number.to_string().into()));
    }
    let text = text.ok_or(Unreadable::NotText)?;
    if text.trim_ascii_start().starts_with('"')
        && let Ok(json) = serde_json::from_str::<&RawValue>(text)
    {
        return Ok(Value::Json(json.get().into()));
    }
    Ok(Value::Text(text.into()))
}

/// Kafka's own serializers write signed numbers. They have none for a single byte, which is from 0
/// to 255.
#[inline]
fn big_endian(bytes: &[u8]) -> Option<i64> {
    Some(match *bytes {
        [byte] => byte.into(),
        [a, b] => i16::from_be_bytes([a, b]).into(),
        [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
        _ => i64::from_be_bytes(bytes.try_into().ok()?),
    })
}

/// Tabs and line breaks may stand around text, as in `low\n`. Alone they are numbers, such as 10.
#[inline]
fn is_printable(text: &str) -> bool {
    let inner = Some(text.trim_ascii()).filter(|inner| !inner.is_empty());
    !inner.unwrap_or(text).contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(bytes: &[u8]) -> String {
        header_text(bytes).unwrap().into_owned()
    }

    #[test]
    fn text_is_left_as_it_is() {
        for same in ["", "7", "42", "high", "12345678", "é", " ", "low\n", "null", "{}", "a\0b"] {
            assert!(matches!(header_text(same.as_bytes()), Ok(Cow::Borrowed(t)) if t == same));
        }
    }

    #[test]
    fn a_json_string_is_its_text() {
        assert_eq!(text(b"\"high\""), "high");
        assert_eq!(text(b" \"caf\\u00e9 \\\"x\\\"\"\n"), "café \"x\"");
        assert_eq!(text(b"\"\""), "");
        for not_one in ["\"", "\"a", "\"a\" or \"b\"", "\"\\q\""] {
            assert_eq!(text(not_one.as_bytes()), not_one);
        }
    }

    #[test]
    fn bytes_that_are_not_printable_are_a_number_if_there_are_1_2_4_or_8() {
        assert_eq!([0, 9, 10, 200].map(|byte| text(&[byte])), ["0", "9", "10", "200"]);
        assert_eq!(text(&65_i16.to_be_bytes()), "65");
        assert_eq!(text(&(-2_i32).to_be_bytes()), "-2");
        assert_eq!(text(&1_800_000_003_000_i64.to_be_bytes()), "1800000003000");
        assert!(matches!(header_text(b"\xff\xff\xff"), Err(Unreadable::NotText)));
    }
}
