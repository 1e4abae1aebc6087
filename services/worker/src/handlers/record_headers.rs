//! Chooses which of a record's headers a handler gets.

use offramp_protocol::Header;

use crate::message::Message;

/// The names, whatever their letter case. `None` is all.
#[derive(Default)]
pub(super) struct RecordHeaders(pub Option<Vec<String>>);

impl RecordHeaders {
    pub fn of<'a>(&self, message: &'a Message) -> impl Iterator<Item = Header<'a>> {
        message.headers().filter(|(name, _)| {
            let is_it = |listed: &String| listed.as_bytes().eq_ignore_ascii_case(name);
            self.0.as_ref().is_none_or(|names| names.iter().any(is_it))
        })
    }
}
