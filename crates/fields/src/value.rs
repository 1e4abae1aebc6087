//! What a field holds, and its forms as text and as JSON.

use std::borrow::Cow;

use crate::Unreadable;

#[derive(Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Text(Cow<'a, str>),
    /// Valid JSON as it was written. A number is never parsed, since a float would lose digits.
    Json(Cow<'a, str>),
}

impl<'a> Value<'a> {
    /// A string without its quotes, or a number or boolean as written. `None` is JSON's null.
    #[inline]
    pub fn into_text(self) -> Result<Option<Cow<'a, str>>, Unreadable> {
        let json = match self {
            Self::Text(text) => return Ok(Some(text)),
            Self::Json(json) => json,
        };
        match (json.bytes().next(), json) {
            (Some(b'{'), _) => Err(Unreadable::Object),
            (Some(b'['), _) => Err(Unreadable::Array),
            (Some(b'n'), _) => Ok(None),
            (Some(b'"'), Cow::Borrowed(json)) if !json.contains('\\') => {
                Ok(Some(json[1..json.len() - 1].into()))
            }
            (Some(b'"'), json) => match serde_json::from_str::<String>(&json) {
                Ok(text) => Ok(Some(text.into())),
                Err(_) => Err(Unreadable::BrokenEscape),
            },
            (_, json) => Ok(Some(json)),
        }
    }

    /// Like [`Self::into_text`], but an object or an array is given as its JSON.
    pub fn into_text_or_json(self) -> Result<Option<Cow<'a, str>>, Unreadable> {
        match self {
            Self::Json(json) if json.starts_with(['{', '[']) => Ok(Some(json)),
            single => single.into_text(),
        }
    }

    /// Text becomes a JSON string. `None` is JSON's null.
    pub fn into_json(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Text(text) => Some(serde_json::Value::from(text).to_string().into()),
            Self::Json(json) => Some(json).filter(|json| json != "null"),
        }
    }
}
