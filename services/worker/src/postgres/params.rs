//! Takes the parameters of the `postgres` handler's statement from a message. They are sent as
//! text, so that PostgreSQL converts each to the type that the statement needs.

use std::borrow::Cow;
use std::error::Error;

use bytes::BytesMut;
use offramp_config::Param;
use offramp_fields::Field;
use offramp_protocol::Record;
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
    let kind = base_type(kind);
    Ok(TextParam(match param {
        Param::Id => owned(message.id()),
        Param::Partition => owned(message.partition().to_string()),
        Param::Offset => owned(message.offset().to_string()),
        Param::Value if is_json(kind) => message.value().map(decode).transpose()?.map(into_bytes),
        Param::Value => message.value().map(Cow::from),
        Param::Field(name) => field(name, kind, &message.record(), message.topic())?,
    }))
}

fn is_json(kind: &Type) -> bool {
    matches!(*kind, Type::JSON | Type::JSONB)
}

/// The type that underlies a domain, which may be built on another domain.
fn base_type(kind: &Type) -> &Type {
    match kind.kind() {
        Kind::Domain(inner) => base_type(inner),
        _ => kind,
    }
}

fn field<'a>(
    field: &Field,
    kind: &Type,
    record: &Record<'a>,
    topic: &'a str,
) -> Result<Option<Cow<'a, [u8]>>, String> {
    let as_it_is = match field {
        Field::Key => return Ok(record.key.map(Cow::from)),
        Field::Topic => Some(topic.as_bytes()),
        Field::Header(name) if *kind == Type::BYTEA => record.headers.get(name),
        _ => None,
    };
    if let Some(bytes) = as_it_is {
        return Ok(Some(bytes.into()));
    }
    let unreadable = |why| format!("{field} cannot be read: {why}");
    // A missing field is an error, because a NULL would silently turn a sum into NULL.
    let value =
        field.find(record, topic).map_err(unreadable)?.ok_or_else(|| match record.value {
            _ if !field.lies_in_value() => format!("the record has no {field}"),
            Some(_) => format!("the value has no {field}"),
            None => format!("the value is null, so it has no {field}"),
        })?;
    let text = match is_json(kind) {
        true => value.into_json(),
        false => value.into_text_or_json().map_err(unreadable)?,
    };
    Ok(text.map(into_bytes))
}

fn decode(value: &[u8]) -> Result<Cow<'_, str>, String> {
    offramp_core::text::decode(value).map_err(|error| format!("the value is not JSON: {error}"))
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
    use offramp_protocol::RecordWriter;

    use super::*;

    fn read(name: &str, kind: &Type, value: &[u8]) -> Result<Option<String>, String> {
        let mut writer = RecordWriter::default();
        let headers = [(&b"org"[..], Some(&b"acme"[..])), (b"n", Some(b"\0\x07"))];
        let (key, headers) = (Some(&br#"{"id": 4}"#[..]), writer.headers(headers.into_iter()));
        let value = Some(value);
        let record =
            Record { offset: 0, timestamp: 0, trace: None, key, headers, value, origin: None };
        let text = field(&name.parse().unwrap(), kind, &record, "t")?;
        Ok(text.map(|text| String::from_utf8(text.into_owned()).unwrap()))
    }

    #[test]
    fn a_pointer_gives_the_fields_own_text() {
        let value = "\u{feff} {\"a/b\": [1, {\"n\": 12345678901234567890.10}], \
                     \"s\": \"x\\\"é\", \"z\": null}\r\n";
        let text = |name| read(name, &Type::TEXT, value.as_bytes());
        let json = |name| read(name, &Type::JSONB, value.as_bytes());
        assert_eq!(text("/a~1b/1/n"), Ok(Some("12345678901234567890.10".into())));
        assert_eq!(text("/a~1b/1"), Ok(Some("{\"n\": 12345678901234567890.10}".into())));
        assert_eq!(text("/s"), Ok(Some("x\"é".into())));
        assert_eq!(json("/s"), Ok(Some("\"x\\\"é\"".into())));
        assert_eq!((text("/z"), json("/z")), (Ok(None), Ok(None)));
        assert_eq!(text("/s/t"), Err("the value has no /s/t".into()));
        let refusal = |value| read("/s", &Type::TEXT, value).unwrap_err();
        assert!(refusal(b"{").contains("not JSON"));
        assert!(refusal(b"{\"s\": \"\xe9\"}").contains("not valid UTF-8"));
    }

    #[test]
    fn a_header_or_a_part_of_the_key_suits_the_parameters_type() {
        for (name, kind, text) in [
            ("key:/id", Type::INT4, "4"),
            ("key", Type::JSONB, r#"{"id": 4}"#),
            ("header:org", Type::TEXT, "acme"),
            ("header:org", Type::JSONB, "\"acme\""),
            ("header:n", Type::INT4, "7"),
            ("header:n", Type::BYTEA, "\0\x07"),
        ] {
            assert_eq!(read(name, &kind, b""), Ok(Some(text.into())), "{name} as {kind}");
        }
        assert_eq!(read("header:x", &Type::BYTEA, b""), Err("the record has no header:x".into()));
    }
}
