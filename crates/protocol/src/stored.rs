//! The envelope of every value in Redis: a version byte, then the value.

use offramp_core::{
    Action, Boundary, Cursors, Marks, Offset, Partition, Progress, Report, Staged, Summary,
    Timestamp, Token, Traced, UnsettledCall,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) const VERSION: u8 = 1;

/// Why bytes could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "a stored {what} has format version {found}, and this Offramp reads up to {VERSION}; \
         upgrade this process"
    )]
    Newer { what: &'static str, found: u8 },
    #[error("a stored {what} is damaged")]
    Damaged { what: &'static str },
}

/// A value with a stored form.
pub trait Stored: Sized {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self, Error>;
}

/// What follows the version byte.
pub(crate) fn body<'a>(bytes: &'a [u8], what: &'static str) -> Result<&'a [u8], Error> {
    match bytes.split_first() {
        Some((&VERSION, body)) => Ok(body),
        Some((&found, _)) if found > VERSION => Err(Error::Newer { what, found }),
        _ => Err(Error::Damaged { what }),
    }
}

pub(crate) fn append(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("writing to a vector cannot fail")
}

/// Reads one value from the front of `bytes`.
pub(crate) fn take<T: DeserializeOwned>(bytes: &mut &[u8], what: &'static str) -> Result<T, Error> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|_| Error::Damaged { what })?;
    *bytes = rest;
    Ok(value)
}

macro_rules! stored_as_postcard {
    ($($type:ty: $what:literal $(if $sound:expr)?,)*) => {$(
        impl Stored for $type {
            fn encode(&self) -> Vec<u8> {
                append(vec![VERSION], self)
            }

            fn decode(bytes: &[u8]) -> Result<Self, Error> {
                let mut rest = body(bytes, $what)?;
                let value = take(&mut rest, $what)?;
                let sound = rest.is_empty() $(&& $sound(&value))?;
                sound.then_some(value).ok_or(Error::Damaged { what: $what })
            }
        }
    )*};
}

stored_as_postcard! {
    Cursors: "cursor" if Cursors::is_sound,
    crate::Confirmed: "confirmed commit",
    Boundary: "boundary",
    Marks: "batch state",
    Progress: "progress record",
    Report: "report",
    Staged: "staging event",
    Summary: "summary",
    Traced: "trace context",
    UnsettledCall: "unsettled call",
    (Token, bool): "settled call",
    (Partition, Offset, Action): "command",
    (Partition, u32, Offset): "confirmed commit",
}

/// For what people may want to read in Redis, and what gains fields without a new version.
macro_rules! stored_as_json {
    ($($type:ty: $what:literal,)*) => {$(
        impl Stored for $type {
            fn encode(&self) -> Vec<u8> {
                let mut bytes = vec![VERSION];
                serde_json::to_writer(&mut bytes, self).expect("it has only text keys");
                bytes
            }

            fn decode(bytes: &[u8]) -> Result<Self, Error> {
                serde_json::from_slice(body(bytes, $what)?).map_err(|_| Error::Damaged { what: $what })
            }
        }
    )*};
}

stored_as_json! {
    crate::Owner: "owner",
    crate::Process: "process record",
    crate::Problem: "notice",
    (crate::Scale, Timestamp): "scale decision",
    crate::SeekRequest: "seek",
    crate::SeekAnswer: "answer to a seek",
}
