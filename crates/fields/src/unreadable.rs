//! Why a field cannot be read. No reason quotes the record, which may be private.

use std::fmt;

use offramp_core::text::InvalidText;

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("the {0} is not JSON: {1}")]
    NotJson(Part, serde_json::Error),
    #[error("the {0} is not JSON: {1}")]
    JsonNotText(Part, InvalidText),
    #[error("the {0} is not JSON with fields, but one string, number or boolean")]
    WithoutFields(Part),
    #[error("it is not valid UTF-8")]
    NotText,
    #[error("it has an escape that stands for no character")]
    BrokenEscape,
    #[error("it is an object, where text or a number is needed")]
    Object,
    #[error("it is an array, where text or a number is needed")]
    Array,
    #[error("it has {bytes} bytes, and the limit is {limit}")]
    TooLong { bytes: usize, limit: usize },
}

/// What a pointer points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Key,
    Value,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Key => "key",
            Self::Value => "value",
        })
    }
}
