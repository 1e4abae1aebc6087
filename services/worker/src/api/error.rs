//! The one error of the API.

use std::fmt;

/// Why a worker cannot start or go on, or why a request was not carried out. Its text names the
/// cause and, where there is one, the remedy.
///
/// What a handler says of one message is a [`Failure`](crate::Failure).
pub struct Error(anyhow::Error);

impl Error {
    // Not `From`, which would put the other crates' errors into the API.
    pub(crate) fn new(cause: impl Into<anyhow::Error>) -> Self {
        Self(cause.into())
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(offramp_config::Error::new(message))
    }

    /// Whether the configuration or the call is wrong, so that trying again cannot help.
    pub fn is_config(&self) -> bool {
        self.0.chain().any(|cause| cause.is::<offramp_config::Error>())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&offramp_runtime::describe(self.0.as_ref()))
    }
}

/// The same text, since this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
