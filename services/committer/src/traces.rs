//! Records the `commit` span of traced messages, which lasts from a message's finish until the
//! committed offset passes it.

use std::collections::BTreeMap;

use offramp_core::{Offset, Partition, TracePoint};
use offramp_runtime::{Context, Service, Tracer, message_attributes};
use offramp_store::{Error, Store};

/// The most spans that wait for a commit. When an unfinished message holds the commit back for
/// long, the oldest are dropped.
const MAX_WAITING: usize = 50_000;

pub(crate) struct Traces {
    tracer: Tracer,
    waiting: Vec<TracePoint>,
}

impl Traces {
    pub fn new(cx: &Context) -> Self {
        Self { tracer: cx.tracing.tracer(Service::Committer), waiting: Vec::new() }
    }

    /// Ends the spans below the positions that Kafka has confirmed.
    pub async fn commit(
        &mut self,
        store: &Store,
        group: &str,
        positions: &BTreeMap<Partition, Offset>,
    ) -> Result<(), Error> {
        if !self.tracer.enabled() {
            return Ok(());
        }
        self.waiting.extend(store.take_traces().await?);
        let is_passed = |traced: &mut TracePoint| {
            positions.get(&traced.partition).is_some_and(|at| traced.offset < *at)
        };
        for TracePoint { context, partition, offset, at } in self.waiting.extract_if(.., is_passed)
        {
            let attributes = message_attributes("commit", group, &partition, offset);
            self.tracer.record(
                "commit",
                Some(context),
                at.into(),
                store.now().max(at).into(),
                attributes,
                None,
            );
        }
        self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING));
        Ok(())
    }
}
