//! Reading a queue's staged messages from outside the prioritizer.

use offramp_core::{MessageDetails, MessageView, Scheduler, SchedulerSettings, Snapshot};
use offramp_store::PayloadRange;

use crate::{Admin, Error};

impl Admin {
    /// The prioritizer's own rules say where each message is.
    pub(crate) async fn ask_scheduler<T: Send + 'static>(
        &self,
        snapshot: Snapshot,
        ask: impl FnOnce(MessageView<'_>) -> T + Send + 'static,
    ) -> T {
        let (settings, now) = (SchedulerSettings::from(&*self.queue), self.store.now());
        // It visits every staged message, which must not hold up the services of this process.
        let asking = tokio::task::spawn_blocking(move || {
            let mut scheduler = Scheduler::load(settings, snapshot, 0, now);
            scheduler.advance(now);
            ask(scheduler.view())
        });
        asking.await.expect("loading a snapshot does not panic")
    }

    /// One for each message; `None` where its batch was freed or copied meanwhile.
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
