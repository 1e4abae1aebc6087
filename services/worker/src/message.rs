//! A claimed message.

use std::sync::Arc;

use offramp_core::{Partition, Ticket, TraceContext};
use offramp_protocol::{IdPrefix, Record};
use offramp_runtime::{format_traceparent, parse_traceparent};

use crate::engine::Parcel;

/// A Kafka record, on one of its attempts.
///
/// Cloning is cheap. A message shares the memory of all those claimed with it, so to keep a part
/// of it for long, copy that part.
#[derive(Clone)]
pub struct Message {
    pub(crate) parcel: Arc<Parcel>,
    /// A position in the claim.
    pub(crate) position: usize,
    /// The span of this attempt, if it is sampled.
    pub(crate) span: Option<Box<TraceContext>>,
}

impl Message {
    /// The same on every attempt, so it serves as an idempotency key.
    pub fn id(&self) -> String {
        let (header, record) = (&self.parcel.claim.run.header, self.record());
        if let Some(origin) = record.origin {
            return origin.id().to_owned();
        }
        IdPrefix::new(&self.parcel.group, &header.partition, header.topic_id)
            .id(record.offset, record.timestamp)
    }

    /// Where it was read, which for a redriven message is the redrive topic.
    pub(crate) fn source(&self) -> &Partition {
        &self.parcel.claim.run.header.partition
    }

    /// The record's offset in its partition.
    pub fn offset(&self) -> i64 {
        self.record().offset
    }

    /// Counts from 1.
    pub fn attempt(&self) -> u32 {
        self.ticket().attempt
    }

    /// The name of its priority level.
    pub fn priority(&self) -> &str {
        &self.parcel.claim.run.header.levels[self.ticket().priority.index()]
    }

    /// The span that the handler's own should continue: this attempt's, or else the producer's.
    pub fn traceparent(&self) -> Option<String> {
        let own = self.span.as_deref().map(|span| (*span, true));
        let (span, sampled) =
            own.or_else(|| parse_traceparent(self.record().headers.get("traceparent")?))?;
        Some(format_traceparent(&span, sampled))
    }

    #[inline]
    pub(crate) fn record(&self) -> Record<'_> {
        self.parcel
            .record(self.position)
            .expect("a claim is checked before its messages are handed out")
    }

    pub(crate) fn generation(&self) -> u32 {
        self.parcel.claim.run.header.generation
    }

    pub(crate) fn is_redriven(&self) -> bool {
        self.record().origin.is_some()
    }

    /// It must not run: the worker is only to look for its receipt.
    pub(crate) fn is_given_up(&self) -> bool {
        self.ticket().attempt == Ticket::GIVEN_UP
    }

    fn ticket(&self) -> &Ticket {
        &self.parcel.claim.run.tickets[self.position]
    }
}
