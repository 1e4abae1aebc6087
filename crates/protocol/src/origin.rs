//! Where a redriven message first came from. It is stored in that message's payload as:
//!
//! ```text
//! topic id | partition i32 | offset of the copy i64 | topic size u8 | topic | message id
//! ```

use offramp_core::{Offset, TopicId};

use crate::letter::DeadLetterHeaders;

/// The original topic, partition and id of a redriven message. A worker has no other source for
/// them, because the message is handed out as a record of the redrive topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin<'a> {
    pub(crate) fixed: &'a [u8; 29],
    pub(crate) names: &'a str,
}

impl<'a> Origin<'a> {
    pub fn id(self) -> &'a str {
        &self.names[self.topic().len()..]
    }

    pub fn topic(self) -> &'a str {
        &self.names[..usize::from(self.fixed[28])]
    }

    pub fn topic_id(self) -> TopicId {
        TopicId(self.field(0))
    }

    pub fn partition(self) -> i32 {
        i32::from_le_bytes(self.field(16))
    }

    /// Where the copy is in the redrive topic.
    pub(crate) fn copy_offset(self) -> Offset {
        i64::from_le_bytes(self.field(20))
    }

    pub(crate) fn pack(
        letter: &DeadLetterHeaders<'_>,
        copy: Offset,
        buffer: &'a mut Vec<u8>,
    ) -> Self {
        buffer.clear();
        buffer.extend(letter.topic_id.0);
        buffer.extend(letter.partition.to_le_bytes());
        buffer.extend(copy.to_le_bytes());
        buffer.push(letter.topic.len() as u8);
        buffer.extend(letter.topic.bytes().chain(letter.id.bytes()));
        Self::parse(buffer).expect("a dead letter's id and topic are short and plain")
    }

    #[cold]
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (fixed, names) = bytes.split_first_chunk::<29>()?;
        let names = str::from_utf8(names).ok()?;
        names.is_char_boundary(usize::from(fixed[28])).then_some(Self { fixed, names })
    }

    fn field<const N: usize>(self, start: usize) -> [u8; N] {
        std::array::from_fn(|n| self.fixed[start + n])
    }
}
