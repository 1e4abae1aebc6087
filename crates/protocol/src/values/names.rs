//! The layouts of the names and numbers that the other values are made of.

use std::sync::Arc;

use offramp_core::{
    BatchId, MessageRef, Offset, Offsets, Partition, PayloadId, Priority, Scope, Timestamp, Token,
    TopicId,
};

use crate::layout::{HasLayout, struct_layout};

macro_rules! stored_as_their_field {
    ($($type:ident($field:ty)),*) => {$(
        impl HasLayout for $type {
            type Layout = $field;

            #[inline]
            fn to_layout(&self) -> $field {
                self.0
            }

            #[inline]
            fn from_layout(layout: $field) -> Self {
                Self(layout)
            }
        }
    )*};
}

stored_as_their_field!(BatchId(u64), Priority(u8), Timestamp(u64), Token(u64), TopicId([u8; 16]));

struct_layout!(PayloadId as PayloadIdV1 { batch: BatchId, revision: u8 });
struct_layout!(MessageRef as MessageRefV1 { batch: BatchId, ordinal: u16 });

// Seeks store these two as JSON, so the names of their fields are part of the format.
struct_layout!(Partition as PartitionV1 { topic: Arc<str>, number: i32 });
struct_layout!(Scope as ScopeV1 { topic: Option<String>, partition: Option<i32> });

/// The start and the end of each range.
impl HasLayout for Offsets {
    type Layout = Vec<(Offset, Offset)>;

    fn to_layout(&self) -> Self::Layout {
        self.ranges().iter().map(|range| (range.start, range.end)).collect()
    }

    fn from_layout(layout: Self::Layout) -> Self {
        layout.into_iter().map(|(start, end)| start..end).collect()
    }
}
