//! The end of what a handler said, for the error of a failed attempt.

use crate::api::failure::MAX_ERROR_BYTES;

#[derive(Default)]
pub(super) struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(&bytes[bytes.len().saturating_sub(MAX_ERROR_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(MAX_ERROR_BYTES));
    }

    /// What failed, followed by the handler's last words if it had any.
    pub fn explain(&self, failure: impl std::fmt::Display) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => failure.to_string(),
            words => format!("{failure}: {words}"),
        }
    }
}
