//! Keeps the end of a handler's output (standard error, or a response body), to quote it in the
//! error of a failed attempt.

use crate::api::failure::MAX_ERROR_BYTES;

/// The last [`MAX_ERROR_BYTES`] of what was pushed.
#[derive(Default)]
pub(super) struct OutputExcerpt(Vec<u8>);

impl OutputExcerpt {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(&bytes[bytes.len().saturating_sub(MAX_ERROR_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(MAX_ERROR_BYTES));
    }

    /// The description of the failure, followed by the output if there was any.
    pub fn append_to(&self, failure: impl std::fmt::Display) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => failure.to_string(),
            output => format!("{failure}: {output}"),
        }
    }
}
