//! The public traits that turn a message's key and value into a handler's typed arguments.

use std::error::Error;

use serde::de::DeserializeOwned;

use crate::{Failure, Message};

/// A type that a key or a value can be read as. A message that cannot be read is rejected.
///
/// | Type | Reads |
/// |---|---|
/// | [`Json<T>`] | JSON |
/// | `String` | UTF-8 text |
/// | `Vec<u8>` | any bytes |
/// | `Option<T>` | null as `None`; the others reject it |
///
/// ```
/// use std::error::Error;
///
/// struct AccountId(u64);
///
/// impl offramp_worker::Decode for AccountId {
///     fn decode(bytes: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
///         Ok(Self(u64::from_be_bytes(bytes.try_into()?)))
///     }
/// }
/// ```
pub trait Decode: Sized {
    /// Reads a key or value that is not null. It may be empty.
    fn decode(bytes: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>>;

    /// The value for a null key or value, or `None` if null is to be rejected.
    fn null() -> Option<Self> {
        None
    }
}

/// A key or value in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Json<T>(pub T);

/// Reads the message's key instead of its value, as in `Key<String>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key<T>(pub T);

impl<T: DeserializeOwned> Decode for Json<T> {
    fn decode(bytes: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        Ok(Self(match offramp_core::text::decode(bytes) {
            Ok(json) => serde_json::from_str(&json)?,
            // The parser refuses invalid bytes only in the strings that `T` reads, so a field in a
            // legacy encoding does not reject a message whose handler ignores that field.
            Err(_) => serde_json::from_slice(bytes)?,
        }))
    }
}

impl Decode for String {
    fn decode(bytes: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        Ok(str::from_utf8(bytes)?.to_owned())
    }
}

impl Decode for Vec<u8> {
    fn decode(bytes: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        Ok(bytes.to_vec())
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(bytes: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        T::decode(bytes).map(Some)
    }

    fn null() -> Option<Self> {
        Some(None)
    }
}

/// What a handler can take as an argument: any [`Decode`] type for the value, a [`Key`], the
/// [`Message`] itself, or a tuple of two or three of these.
pub trait FromMessage: Sized {
    /// Makes the argument. If it fails, the handler is not called.
    fn from_message(message: &Message) -> Result<Self, Failure>;
}

impl<T: Decode> FromMessage for T {
    #[inline]
    fn from_message(message: &Message) -> Result<Self, Failure> {
        read(message.value(), "value")
    }
}

impl<T: Decode> FromMessage for Key<T> {
    #[inline]
    fn from_message(message: &Message) -> Result<Self, Failure> {
        read(message.key(), "key").map(Self)
    }
}

impl FromMessage for Message {
    #[inline]
    fn from_message(message: &Message) -> Result<Self, Failure> {
        Ok(message.clone())
    }
}

impl<A: FromMessage, B: FromMessage> FromMessage for (A, B) {
    fn from_message(message: &Message) -> Result<Self, Failure> {
        Ok((message.decode()?, message.decode()?))
    }
}

impl<A: FromMessage, B: FromMessage, C: FromMessage> FromMessage for (A, B, C) {
    fn from_message(message: &Message) -> Result<Self, Failure> {
        Ok((message.decode()?, message.decode()?, message.decode()?))
    }
}

fn read<T: Decode>(bytes: Option<&[u8]>, part: &str) -> Result<T, Failure> {
    match bytes {
        Some(bytes) => T::decode(bytes).map_err(|error| {
            let error = offramp_runtime::describe(&*error);
            Failure::reject(format!("cannot decode the {part}: {error}"))
        }),
        None => T::null().ok_or_else(|| {
            Failure::reject(format!("the {part} is null; decode it as an Option to accept that"))
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct User {
        name: String,
    }

    #[test]
    fn json_is_refused_only_for_invalid_bytes_that_the_handler_would_get() {
        let name = |bytes| Json::<User>::decode(bytes).ok().map(|Json(user)| user.name);
        assert_eq!(name(b"\xef\xbb\xbf{\"name\": \"Zo\xc3\xab\"}").unwrap(), "Zoë");
        assert_eq!(name(b"{\"name\": \"Zo\xeb\"}"), None);
        assert_eq!(name(b"{\"name\": \"Ann\", \"ignored\": \"Zo\xeb\"}").unwrap(), "Ann");
    }
}
