//! Reads the messages that a queue has in Redis, without the help of a running prioritizer.

use offramp_core::{MessageDetails, MessageView, Scheduler, SchedulerSettings, Snapshot};
use offramp_store::PayloadRange;

use crate::{Admin, Error};

impl Admin {
    pub(crate) async fn snapshot(&self) -> Result<Snapshot, Error> {
        let store = self.redis(self.store.for_reading().await)?;
        Ok(self.redis(store.snapshot().await)?.0)
    }

    /// Loads the snapshot into a private scheduler and queries it, so that the answer follows the
    /// same rules as the prioritizer's.
    pub(crate) async fn ask_scheduler<T: Send + 'static>(
        &self,
        snapshot: Snapshot,
        ask: impl FnOnce(MessageView<'_>) -> T + Send + 'static,
    ) -> T {
        let (settings, now) = (SchedulerSettings::from(&*self.queue), self.store.now());
        // Loading visits every staged message, which must not block this process's async tasks.
        let asking = tokio::task::spawn_blocking(move || {
            let mut scheduler = Scheduler::load(settings, snapshot, 0, now);
            scheduler.advance(now);
            ask(scheduler.view())
        });
        asking.await.expect("loading a snapshot does not panic")
    }

    /// Reads each message's payload. It is `None` if its batch was freed or copied meanwhile.
    pub(crate) async fn payloads(
        &self,
        messages: &[&MessageDetails],
    ) -> Result<Vec<Option<Vec<u8>>>, Error> {
        let span = |message: &&MessageDetails| {
            let (payload, start, size) = message.payload;
            PayloadRange { payload, range: start..start + size }
        };
        let spans: Vec<_> = messages.iter().map(span).collect();
        let payloads = self.redis(self.store.read(&spans).await)?.into_iter();
        Ok(payloads.map(|payload| (!payload.is_empty()).then(|| Vec::from(payload))).collect())
    }
}
