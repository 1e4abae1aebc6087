//! [`Error`], the only error type that the public API's own operations return.

use std::fmt;

/// Why a worker cannot start or go on, or why a request was not carried out. Its text names the
/// cause and, where there is one, the remedy.
///
/// A handler reports the failure of one message with a [`Failure`](crate::Failure) instead.
pub struct Error(anyhow::Error);

impl Error {
    // This is not a `From` impl, which would make the internal crates' errors part of the API.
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

/// Prints the same text as `Display`, because a `main` that returns an error prints it with
/// `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
