//! From a message to a handler's arguments.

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

    /// What null stands for, if anything.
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
        // A file that was produced as it was saved may start with a byte order mark.
        Ok(Self(serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))?))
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
