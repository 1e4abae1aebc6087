//! Lists a queue's parked messages, which wait for a time or an operator, for the dashboard.

use crate::{Admin, Describer, Error, MessageAddress, MessageLocation};

impl Admin {
    /// How many staged messages are parked, and a page of them, those that need an operator first.
    pub async fn parked(
        &self,
        skip: usize,
        limit: usize,
    ) -> Result<(usize, Vec<(MessageAddress, MessageLocation)>), Error> {
        let snapshot = self.snapshot().await?;
        let pauses = snapshot.pauses.clone();
        let (total, page) =
            self.ask_scheduler((snapshot, None), move |view| view.parked_page(skip, limit)).await;
        let messages: Vec<_> = page.iter().filter_map(|(_, message)| message.staged).collect();
        let (payloads, now) = (self.payloads(&messages).await?, self.store.now());
        let describer = Describer { queue: &self.queue, pauses: &pauses, now };
        let page = page.into_iter().zip(payloads).map(|((partition, message), payload)| {
            let words = describer.describe(&partition, &message, false);
            let address = MessageAddress { partition, offset: message.offset };
            (address, MessageLocation { words, details: Some(message), payload })
        });
        Ok((total, page.collect()))
    }
}
