//! The parked messages of a queue.

use offramp_core::{Explanation, Scheduler, Settings};
use offramp_store::Span;

use crate::{Admin, Error, Located, MessageAddress, describe};

impl Admin {
    /// How many messages are parked, and a page of them, those that need an operator first.
    pub async fn parked(
        &self,
        skip: usize,
        limit: usize,
    ) -> Result<(usize, Vec<(MessageAddress, Located)>), Error> {
        let (snapshot, _) = self.redis(self.store.snapshot().await)?;
        let (settings, now) = (Settings::from(&*self.queue), self.store.now());
        // It visits every staged message, which must not hold up the services of this process.
        let listing = tokio::task::spawn_blocking(move || {
            let mut scheduler = Scheduler::load(settings, snapshot, 0, now);
            scheduler.take_decisions(now);
            scheduler.parked_page(skip, limit)
        });
        let (total, page) = listing.await.expect("loading a snapshot does not panic");
        if page.is_empty() {
            return Ok((total, Vec::new()));
        }
        let span = |message: &Explanation| {
            let (payload, start, size) = message.payload;
            Span { payload, range: start..start + size }
        };
        let spans = Vec::from_iter(page.iter().map(|(_, message)| span(message)));
        let payloads = self.redis(self.store.read(&spans).await)?;
        let page = page.into_iter().zip(payloads).map(|((partition, message), payload)| {
            let address = MessageAddress { partition, offset: message.offset };
            let payload = (!payload.is_empty()).then(|| Vec::from(payload));
            let words = describe(&message, false, now);
            (address, Located { words, staged: Some(message), payload })
        });
        Ok((total, page.collect()))
    }
}
