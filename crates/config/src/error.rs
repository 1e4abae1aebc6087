//! This crate's error, and the setting and origin that its message names.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A wrong configuration or call. A process that meets one exits with status 2.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
}

impl Error {
    /// An error whose message already names the cause and the remedy.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into() }
    }
}

/// A setting and where its value came from.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Place {
    pub setting: String,
    /// A file and line, a variable or a flag; `None` if no source has the setting or its table.
    pub origin: Option<String>,
}

impl Place {
    pub fn error(&self, problem: impl fmt::Display) -> Error {
        let setting = self.setting.escape_debug();
        Error::new(match &self.origin {
            Some(origin) => format!("{setting}: {problem} ({origin})"),
            None => format!("{setting}: {problem}"),
        })
    }
}
