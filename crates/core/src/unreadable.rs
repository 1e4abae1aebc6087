//! Counts the records with a field that cannot be read, and keeps one of them to show.

use crate::{Offset, Partition, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnreadableFields {
    /// How many records have had one.
    pub count: u64,
    /// One of the latest.
    pub example: Option<UnreadableField>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnreadableField {
    /// The setting that names the field, such as `tenant.field`, and its value.
    pub setting: String,
    pub field: String,
    pub partition: Partition,
    pub offset: Offset,
    pub reason: String,
    pub read_at: Timestamp,
}

impl UnreadableFields {
    /// Adds those that were found later.
    pub fn add(&mut self, later: Self) {
        self.count += later.count;
        self.example = later.example.or(self.example.take());
    }
}
