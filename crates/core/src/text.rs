//! Decoding the text that people and their programs write.
//!
//! Text is UTF-8, unless a byte order mark says that it is UTF-16. The mark is not part of the
//! text. Valid UTF-8 is borrowed rather than copied, so these functions may run for every message.

use std::borrow::Cow;
use std::fmt;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Bytes that are not valid in their encoding.
#[derive(Debug, PartialEq, Eq)]
pub struct InvalidText(&'static Encoding);

impl fmt::Display for InvalidText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it is not valid {}", self.0.name())
    }
}

impl std::error::Error for InvalidText {}

/// Refuses invalid bytes, so it never alters a user's data.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, InvalidText> {
    let (text, encoding, had_errors) = UTF_8.decode(bytes);
    if had_errors { Err(InvalidText(encoding)) } else { Ok(text) }
}

/// Replaces invalid bytes with U+FFFD. This suits input where they may stand in a part that does
/// not matter, such as a comment or a handler's error message.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// The bytes of a line feed in a stream that starts with `start`, if that stream is UTF-16. A
/// reader needs them to cut the stream into lines before it can decode one.
pub fn utf16_line_feed(start: &[u8]) -> Option<[u8; 2]> {
    let (encoding, _) = Encoding::for_bom(start)?;
    let line_feeds = [(UTF_16LE, *b"\n\0"), (UTF_16BE, *b"\0\n")];
    line_feeds.into_iter().find_map(|(of, bytes)| (of == encoding).then_some(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf8_is_borrowed_with_or_without_a_byte_order_mark() {
        for text in ["é€", "\u{feff}é€"] {
            assert!(matches!(decode(text.as_bytes()), Ok(Cow::Borrowed("é€"))));
            assert!(matches!(decode_lossy(text.as_bytes()), Cow::Borrowed("é€")));
        }
    }

    #[test]
    fn utf16_is_read_in_the_order_that_its_mark_gives() {
        assert_eq!(decode(b"\xff\xfe\xe9\x00\xac\x20").unwrap(), "é€");
        assert_eq!(decode(b"\xfe\xff\x00\xe9\x20\xac").unwrap(), "é€");
    }

    #[test]
    fn invalid_bytes_are_refused_unless_the_caller_allows_replacing_them() {
        let refusal = |bytes| decode(bytes).unwrap_err().to_string();
        assert_eq!(refusal(b"caf\xe9"), "it is not valid UTF-8");
        assert_eq!(refusal(b"\xff\xfe\x00\xd8"), "it is not valid UTF-16LE");
        assert_eq!(refusal(b"\xfe\xff\x00"), "it is not valid UTF-16BE");
        assert_eq!(decode_lossy(b"caf\xe9"), "caf\u{fffd}");
    }
}
