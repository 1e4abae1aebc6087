//! The end of what a handler said, for the error of a failed attempt.

pub(super) const KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(&bytes[bytes.len().saturating_sub(KEPT)..]);
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }

    /// What failed, followed by the handler's last words if it had any.
    pub fn explain(&self, failure: impl std::fmt::Display) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => failure.to_string(),
            words => format!("{failure}: {words}"),
        }
    }
}
