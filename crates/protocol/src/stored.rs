//! How a value is stored in Redis: the version of its type's format, then the value.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::layout::HasLayout;

/// Why bytes could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "a stored {what} has format version {found}, and this Offramp reads up to {known}; \
         upgrade this process"
    )]
    Newer { what: &'static str, found: u8, known: u8 },
    #[error("a stored {what} is damaged")]
    Damaged { what: &'static str },
}

/// A value with a stored form.
pub trait Stored: Sized {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self, Error>;
}

/// The format of one type. Each counts its own versions, so that a change to one type leaves the
/// bytes of all the others readable by older processes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Format {
    /// What errors call a value of the type.
    pub what: &'static str,
    pub version: u8,
}

impl Format {
    pub const fn damaged(self) -> Error {
        Error::Damaged { what: self.what }
    }

    /// Checks the version byte, and returns the bytes after it.
    #[inline]
    pub fn body(self, bytes: &[u8]) -> Result<&[u8], Error> {
        match bytes.split_first() {
            Some((&found, body)) if found == self.version => Ok(body),
            Some((&found, _)) if found > self.version => {
                Err(Error::Newer { what: self.what, found, known: self.version })
            }
            _ => Err(self.damaged()),
        }
    }

    /// Like [`Self::body`], for a type that reads all its earlier versions. Returns the version too.
    pub fn any_version(self, bytes: &[u8]) -> Result<(u8, &[u8]), Error> {
        let version = bytes.first().map_or(1, |found| (*found).clamp(1, self.version));
        Ok((version, Self { version, ..self }.body(bytes)?))
    }

    /// Reads one postcard value from the front of `bytes`, and advances them past it.
    pub fn take<T: DeserializeOwned>(self, bytes: &mut &[u8]) -> Result<T, Error> {
        let (value, rest) = postcard::take_from_bytes(bytes).map_err(|_| self.damaged())?;
        *bytes = rest;
        Ok(value)
    }

    pub fn encode_postcard(self, value: &impl Serialize) -> Vec<u8> {
        append(vec![self.version], value)
    }

    pub fn decode_postcard<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Error> {
        let mut rest = self.body(bytes)?;
        let value = self.take(&mut rest)?;
        rest.is_empty().then_some(value).ok_or(self.damaged())
    }

    pub fn decode_layout<T: HasLayout>(self, bytes: &[u8]) -> Result<T, Error> {
        self.decode_postcard(bytes).map(T::from_layout)
    }

    pub fn encode_json(self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = vec![self.version];
        serde_json::to_writer(&mut bytes, value).expect("stored values have only text keys");
        bytes
    }

    pub fn decode_json<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(self.body(bytes)?).map_err(|_| self.damaged())
    }
}

/// Adds a postcard value to the end of `bytes`.
pub(crate) fn append(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("writing to a vector cannot fail")
}

/// Stores a type as its layout, in postcard. A value of version 1 is read by the function after
/// `from 1`, and a value that fails the check after `if` is damaged.
macro_rules! stored_as_postcard {
    ($type:ty, $what:literal, version $version:literal $(, from 1 $convert:path)? $(, if $is_sound:expr)?) => {
        impl $crate::Stored for $type {
            fn encode(&self) -> Vec<u8> {
                let format = $crate::stored::Format { what: $what, version: $version };
                format.encode_postcard(&$crate::layout::HasLayout::to_layout(self))
            }

            fn decode(bytes: &[u8]) -> Result<Self, $crate::Error> {
                let format = $crate::stored::Format { what: $what, version: $version };
                let value: Self = match bytes.first() {
                    $(Some(1) => $convert($crate::stored::Format { version: 1, ..format }.decode_layout(bytes)?),)?
                    _ => format.decode_layout(bytes)?,
                };
                $(if !$is_sound(&value) {
                    return Err(format.damaged());
                })?
                Ok(value)
            }
        }
    };
}

/// Stores one of this crate's own types as JSON. This suits values that people may want to read in
/// Redis, and types that gain fields without a new version.
macro_rules! stored_as_json {
    ($type:ty, $what:literal, version $version:literal) => {
        impl $crate::Stored for $type {
            fn encode(&self) -> Vec<u8> {
                $crate::stored::Format { what: $what, version: $version }.encode_json(self)
            }

            fn decode(bytes: &[u8]) -> Result<Self, $crate::Error> {
                $crate::stored::Format { what: $what, version: $version }.decode_json(bytes)
            }
        }
    };
}

pub(crate) use {stored_as_json, stored_as_postcard};
