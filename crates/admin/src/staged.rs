//! Reads the messages that a queue has in Redis, without the help of a running prioritizer.

use offramp_core::{
    Event, IndexPage, MessageView, Scheduler, SchedulerSettings, Snapshot, StagedPayload,
};
use offramp_store::PayloadRange;

use crate::{Admin, Error, MessageAddress};

impl Admin {
    pub(crate) async fn snapshot(&self) -> Result<Snapshot, Error> {
        let store = self.redis(self.store.for_reading().await)?;
        Ok(self.redis(store.snapshot().await)?.0)
    }

    /// A snapshot, and the one page of the index that would have this message.
    pub(crate) async fn snapshot_for(
        &self,
        address: &MessageAddress,
    ) -> Result<(Snapshot, Option<IndexPage>), Error> {
        let page = async || self.redis(self.store.page(&address.partition, address.offset).await);
        let has_it = |page: &IndexPage| page.entries.iter().any(|of| of.offset == address.offset);
        // The message may move between its batch and the index while the snapshot is read.
        let (before, mut snapshot) = (page().await?.filter(has_it), self.snapshot().await?);
        let page = if before.is_some() { before } else { page().await?.filter(has_it) };
        if let Some(page) = &page {
            let is_in_page =
                |offset| page.entries.binary_search_by_key(&offset, |of| of.offset).is_ok();
            snapshot.inbox.iter_mut().for_each(|event| {
                if let Event::Staged(position, _, announcement) = event
                    && position.partition == page.partition
                {
                    announcement.entries.retain(|entry| !is_in_page(entry.offset));
                }
            });
        }
        Ok((snapshot, page))
    }

    /// Loads a snapshot and some pages of the index into a private scheduler and queries it, so that
    /// the answer follows the same rules as the prioritizer's.
    pub(crate) async fn ask_scheduler<T: Send + 'static>(
        &self,
        state: (Snapshot, impl IntoIterator<Item = IndexPage> + Send + 'static),
        ask: impl FnOnce(MessageView<'_>) -> T + Send + 'static,
    ) -> T {
        let (settings, now) = (SchedulerSettings::from(&*self.queue), self.store.now());
        // Loading visits every staged message, which must not block this process's async tasks.
        let asking = tokio::task::spawn_blocking(move || {
            let mut scheduler = Scheduler::load(settings, state, 0, now);
            scheduler.advance(now);
            ask(scheduler.view())
        });
        asking.await.expect("loading a snapshot does not panic")
    }

    /// Reads each message's payload. It is `None` if its batch was freed or copied meanwhile.
    pub(crate) async fn payloads(
        &self,
        messages: &[StagedPayload],
    ) -> Result<Vec<Option<Vec<u8>>>, Error> {
        let span = |message: &StagedPayload| {
            let (payload, start, size) = message.payload;
            PayloadRange { payload, range: start..start + size }
        };
        let spans: Vec<_> = messages.iter().map(span).collect();
        let payloads = self.redis(self.store.read(&spans).await)?.into_iter();
        Ok(payloads.map(|payload| (!payload.is_empty()).then(|| Vec::from(payload))).collect())
    }
}
