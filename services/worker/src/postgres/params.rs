//! Takes the parameters of the `postgres` handler's statement from a message. They are sent as
//! text, so that PostgreSQL converts each to the type that the statement needs.

use std::borrow::Cow;
use std::collections::HashMap;
use std::error::Error;
use std::fmt::Display;

use bytes::BytesMut;
use offramp_config::Param;
use serde_json::value::RawValue;
use tokio_postgres::types::{Format, IsNull, Kind, ToSql, Type, to_sql_checked};

use crate::Message;

/// A parameter in text form. `None` is NULL.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct TextParam<'a>(Option<Cow<'a, [u8]>>);

/// Takes one parameter from the message. An error is permanent, so the message is rejected.
pub(super) fn fill<'a>(
    param: &Param,
    kind: &Type,
    message: &'a Message,
) -> Result<TextParam<'a>, String> {
    let owned = |text: String| Some(Cow::Owned(text.into_bytes()));
    let is_json = matches!(*base_type(kind), Type::JSON | Type::JSONB);
    Ok(TextParam(match param {
        Param::Id => owned(message.id()),
        Param::Topic => Some(message.topic().as_bytes().into()),
        Param::Partition => owned(message.partition().to_string()),
        Param::Offset => owned(message.offset().to_string()),
        Param::Key => message.key().map(Cow::from),
        Param::Value if is_json => message.value().map(decode).transpose()?.map(into_bytes),
        Param::Value => message.value().map(Cow::from),
        Param::Pointer(pointer) => {
            let value = message.value().ok_or(format!("the value is null, so it has no {pointer}"));
            return field(value?, pointer, is_json);
        }
    }))
}

/// The type that underlies a domain, which may be built on another domain.
fn base_type(kind: &Type) -> &Type {
    match kind.kind() {
        Kind::Domain(inner) => base_type(inner),
        _ => kind,
    }
}

fn field<'a>(value: &'a [u8], pointer: &str, is_json: bool) -> Result<TextParam<'a>, String> {
    Ok(TextParam(match decode(value)? {
        Cow::Borrowed(json) => field_text(json, pointer, is_json)?.map(into_bytes),
        Cow::Owned(json) => {
            field_text(&json, pointer, is_json)?.map(|text| text.into_owned().into_bytes().into())
        }
    }))
}

/// The text of the field at a JSON pointer. A number is never parsed, since a float would lose
/// digits.
fn field_text<'a>(
    json: &'a str,
    pointer: &str,
    is_json: bool,
) -> Result<Option<Cow<'a, str>>, String> {
    let mut json: &RawValue = serde_json::from_str(json).map_err(not_json)?;
    for step in pointer.split('/').skip(1) {
        // A missing field is an error, because a NULL would silently turn a sum into NULL.
        json = child(json, &step.replace("~1", "/").replace("~0", "~"))
            .ok_or_else(|| format!("the value has no {pointer}"))?;
    }
    Ok(match json.get() {
        "null" => None,
        text if text.starts_with('"') && !is_json => {
            Some(serde_json::from_str::<String>(text).map_err(not_json)?.into())
        }
        text => Some(text.into()),
    })
}

fn child<'a>(json: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    if json.get().starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json.get()).ok()?;
        return items.get(name.parse::<usize>().ok()?).copied();
    }
    serde_json::from_str::<HashMap<String, &RawValue>>(json.get()).ok()?.remove(name)
}

fn decode(value: &[u8]) -> Result<Cow<'_, str>, String> {
    offramp_core::text::decode(value).map_err(not_json)
}

fn not_json(error: impl Display) -> String {
    format!("the value is not JSON: {error}")
}

fn into_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

impl ToSql for TextParam<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Send + Sync>> {
        let Some(bytes) = &self.0 else { return Ok(IsNull::Yes) };
        out.extend_from_slice(bytes);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    /// Sends `bytea` as binary, because in text form its backslashes would be read as escapes.
    fn encode_format(&self, kind: &Type) -> Format {
        if *base_type(kind) == Type::BYTEA { Format::Binary } else { Format::Text }
    }

    to_sql_checked!();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pointer_gives_the_fields_own_text() {
        let value = "\u{feff} {\"a/b\": [1, {\"n\": 12345678901234567890.10}], \
                     \"s\": \"x\\\"é\", \"z\": null}\r\n";
        let read = |pointer, is_json| {
            let text = field(value.as_bytes(), pointer, is_json)?.0;
            Ok::<_, String>(text.map(|text| String::from_utf8(text.into_owned()).unwrap()))
        };
        assert_eq!(read("/a~1b/1/n", false), Ok(Some("12345678901234567890.10".into())));
        assert_eq!(read("/s", false), Ok(Some("x\"é".into())));
        assert_eq!(read("/s", true), Ok(Some("\"x\\\"é\"".into())));
        assert_eq!(read("/z", false), Ok(None));
        assert_eq!(read("/s/t", false), Err("the value has no /s/t".into()));
        assert!(field(b"{", "/s", false).unwrap_err().contains("not JSON"));
        assert!(field(b"{\"s\": \"\xe9\"}", "/s", false).unwrap_err().contains("not valid UTF-8"));
    }
}
