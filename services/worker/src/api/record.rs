//! What a program can read of a message's record.

use std::fmt;
use std::time::{Duration, SystemTime};

use crate::{Failure, FromMessage, Message};

impl Message {
    /// The topic that the record was produced to.
    pub fn topic(&self) -> &str {
        self.record().origin.map_or(&self.source().topic, |origin| origin.topic())
    }

    /// The number of the record's partition.
    pub fn partition(&self) -> i32 {
        self.record().origin.map_or(self.source().number, |origin| origin.partition())
    }

    /// The record's timestamp, unless the producer gave none.
    pub fn timestamp(&self) -> Option<SystemTime> {
        let millis = u64::try_from(self.record().timestamp).ok()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
    }

    /// `None` if the key is null, which is not the same as empty.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.record().key
    }

    /// `None` for a tombstone.
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.record().value
    }

    /// Every header's name and value, in order. Names may repeat, and need not be text.
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.record().headers
    }

    /// The value of the last header of this name, whatever its letter case.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.record().headers.get(name)
    }

    /// Reads the message as a handler's argument would, such as `Json<T>` or `Key<String>`.
    #[inline]
    pub fn decode<T: FromMessage>(&self) -> Result<T, Failure> {
        T::from_message(self)
    }
}

/// Leaves out the key, the value and the headers, which may be private.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("topic", &self.topic())
            .field("partition", &self.partition())
            .field("offset", &self.offset())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
