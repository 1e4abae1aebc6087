//! The JSON format of messages and of a handler's replies. The `pipe` handler uses it, and so does
//! the `http` handler when it sends several messages in a request.

use std::io::{self, Write};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use offramp_config::parse_duration;
use offramp_core::Outcome;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::ser::Formatter;

use super::record_headers::RecordHeaders;
use crate::api::failure::MAX_ERROR_BYTES;
use crate::message::Message;

/// Appends the message as a JSON object without any line break.
pub(super) fn write_message(message: &Message, headers: &RecordHeaders, json: &mut Vec<u8>) {
    let mut serializer = serde_json::Serializer::with_formatter(json, SingleLineFormatter);
    MessageObject(message, headers).serialize(&mut serializer).expect("a Vec takes any write");
}

/// A formatter that also escapes Unicode's line breaks. JSON allows them in strings, but some line
/// readers split at them.
struct SingleLineFormatter;

impl Formatter for SingleLineFormatter {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        json: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let mut start = 0;
        if !text.is_ascii() {
            for (at, found) in text.char_indices() {
                if matches!(found, '\u{85}' | '\u{2028}' | '\u{2029}') {
                    write!(json, "{}\\u{:04x}", &text[start..at], u32::from(found))?;
                    start = at + found.len_utf8();
                }
            }
        }
        json.write_all(&text.as_bytes()[start..])
    }
}

struct MessageObject<'a>(&'a Message, &'a RecordHeaders);

impl Serialize for MessageObject<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (message, record, mut map) = (self.0, self.0.record(), serializer.serialize_map(None)?);
        map.serialize_entry("id", &message.id())?;
        map.serialize_entry("topic", message.topic())?;
        map.serialize_entry("partition", &message.partition())?;
        map.serialize_entry("offset", &message.offset())?;
        map.serialize_entry("timestamp", &record.timestamp)?;
        map.serialize_entry("attempt", &message.attempt())?;
        map.serialize_entry("priority", message.priority())?;
        if let Some(tenant) = message.tenant() {
            map.serialize_entry("tenant", tenant)?;
        }
        bytes_entry(&mut map, ["key", "key_base64"], record.key)?;
        bytes_entry(&mut map, ["value", "value_base64"], record.value)?;
        map.serialize_entry("headers", &Vec::from_iter(self.1.of(message).map(HeaderObject)))?;
        if let Some(traceparent) = message.traceparent() {
            map.serialize_entry("traceparent", &traceparent)?;
        }
        map.end()
    }
}

struct HeaderObject<'a>(offramp_protocol::Header<'a>);

impl Serialize for HeaderObject<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ((name, value), mut map) = (self.0, serializer.serialize_map(None)?);
        bytes_entry(&mut map, ["name", "name_base64"], Some(name))?;
        bytes_entry(&mut map, ["value", "value_base64"], value)?;
        map.end()
    }
}

/// Writes the bytes as text if they are UTF-8, and otherwise as Base64 under another name.
fn bytes_entry<M: SerializeMap>(
    map: &mut M,
    [as_text, as_base64]: [&str; 2],
    bytes: Option<&[u8]>,
) -> Result<(), M::Error> {
    match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
        Ok(text) => map.serialize_entry(as_text, &text),
        Err(bytes) => map.serialize_entry(as_base64, &BASE64_STANDARD.encode(bytes)),
    }
}

/// A handler's reply: any JSON object with an id and an outcome. The fields are loosely typed, so
/// that a malformed reply fails its message with an explanation instead of being ignored.
#[derive(Debug, Deserialize)]
pub(super) struct HandlerReply {
    pub id: String,
    outcome: Value,
    #[serde(default)]
    after: Value,
    #[serde(default)]
    error: Value,
}

impl HandlerReply {
    pub const OUTCOMES: [&str; 4] = ["done", "retry", "busy", "reject"];

    pub fn parse(json: &str) -> Option<Self> {
        // Require an object, because serde would also read an array as a struct.
        json.starts_with('{').then(|| serde_json::from_str(json).ok())?
    }

    /// The outcome that the reply asks for. `default_delay` applies if it has no `after`.
    pub fn outcome(self, default_delay: Option<Duration>) -> Outcome {
        let name = self.outcome.as_str().unwrap_or_default().trim().to_ascii_lowercase();
        if name == "done" {
            return Outcome::Done;
        }
        let mut error = match self.error {
            _ if !Self::OUTCOMES.contains(&&*name) => format!(
                "the reply's outcome must be done, retry, busy or reject, not {}",
                self.outcome
            ),
            Value::Null => format!("the handler replied {name}"),
            Value::String(text) => text,
            other => other.to_string(),
        };
        let after = match &self.after {
            Value::String(text) => parse_duration(text).ok(),
            other => other.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        };
        if after.is_none() && !self.after.is_null() {
            error = format!("(after must be like \"30s\", not {}) {error}", self.after);
        }
        error.truncate(error.floor_char_boundary(MAX_ERROR_BYTES));
        match &*name {
            "reject" => Outcome::Reject { error },
            "busy" => Outcome::Busy { after: after.or(default_delay), error },
            _ => Outcome::Retry { after: after.or(default_delay), error },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(fields: &str) -> Outcome {
        HandlerReply::parse(&format!(r#"{{"id":"m",{fields}}}"#)).unwrap().outcome(None)
    }

    #[test]
    fn a_reply_is_read_as_people_write_it() {
        assert_eq!(outcome(r#""outcome":" Done ","error":null,"more":1"#), Outcome::Done);
        let after = Some(Duration::from_secs(30));
        assert_eq!(
            outcome(r#""outcome":"retry","after":"30s","error":"full""#),
            Outcome::Retry { after, error: "full".into() }
        );
        assert_eq!(
            outcome(r#""outcome":"busy","after":30,"error":{"code":7}"#),
            Outcome::Busy { after, error: r#"{"code":7}"#.into() }
        );
        let long = outcome(&format!(r#""outcome":"reject","error":"{}""#, "€".repeat(1000)));
        assert_eq!(long, Outcome::Reject { error: "€".repeat(341) });
    }

    #[test]
    fn a_wrong_reply_fails_its_message_and_says_why() {
        for (fields, said) in [
            (r#""outcome":"ok""#, r#"done, retry, busy or reject, not "ok""#),
            (r#""outcome":true"#, "not true"),
            (r#""outcome":"retry","after":"soon""#, r#"not "soon""#),
            (r#""outcome":"retry","after":-1"#, "not -1"),
        ] {
            let Outcome::Retry { after: None, error } = outcome(fields) else { panic!("{fields}") };
            assert!(error.contains(said), "{error}");
        }
    }

    #[test]
    fn other_output_is_no_reply() {
        for line in ["", "done", r#"["m","done"]"#, r#"{"id":"m"}"#, r#"{"outcome":"done"}"#] {
            assert!(HandlerReply::parse(line).is_none(), "{line}");
        }
    }
}
