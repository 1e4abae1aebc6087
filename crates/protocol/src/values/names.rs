//! The layouts of the names and numbers that the other values are made of.

use std::sync::Arc;

use offramp_core::{
    BatchId, Levels, MessageRef, Offset, Offsets, Partition, PayloadId, Priority, Scope,
    TenantColumn, TenantNames, Timestamp, Token, TopicId,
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

stored_as_their_field!(
    BatchId(u64),
    Levels(u8),
    Priority(u8),
    Timestamp(u64),
    Token(u64),
    TopicId([u8; 16])
);

struct_layout!(PayloadId as PayloadIdV1 { batch: BatchId, revision: u8 });
struct_layout!(MessageRef as MessageRefV1 { batch: BatchId, ordinal: u16 });

struct_layout!(TenantNames as TenantNamesV1 { text: String, ends: Vec<u32> });
struct_layout!(TenantColumn as TenantColumnV1 { names: TenantNames, places: Vec<u32> });

// Seeks store these two as JSON, so the names of their fields are part of the format.
struct_layout!(Partition as PartitionV1 { topic: Arc<str>, number: i32 });
struct_layout!(Scope as ScopeV1 { topic: Option<String>, partition: Option<i32> });

/// The distances from one edge of the ranges to the next, which usually take one byte each. If
/// their number is odd, the last range has no end.
impl HasLayout for Offsets {
    type Layout = Vec<u64>;

    fn to_layout(&self) -> Vec<u64> {
        let step =
            |last: &mut Offset, edge: Offset| Some(edge.abs_diff(std::mem::replace(last, edge)));
        self.edges().filter(|&edge| edge != Offset::MAX).scan(0, step).collect()
    }

    fn from_layout(steps: Vec<u64>) -> Self {
        let mut edge: Offset = 0;
        let mut next = |step: Option<&u64>| {
            edge = step.map_or(Offset::MAX, |&step| edge.saturating_add_unsigned(step));
            edge
        };
        steps.chunks(2).map(|steps| next(steps.first())..next(steps.get(1))).collect()
    }
}
