//! Follows the prioritizer's journal, and works out from it what the next checkpoint holds.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use offramp_core::{Checkpoint, CommitStep, JournalFollower, Partition};
use offramp_protocol::JournalMissed;
use offramp_store::{RoundStart, Store};
use tokio::time::Instant;

use crate::plan::Steps;
use crate::round::RoundError;
use crate::views::OffsetViews;

/// How long the prioritizer gets to send whole states, before it is asked again.
const ASK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct ExactStates {
    follower: JournalFollower,
    asked_at: Option<Instant>,
}

impl ExactStates {
    /// `saved` as these steps change it, apart from the pauses. A partition whose exact state is not
    /// known stays as it was.
    pub async fn next_checkpoint(
        &mut self,
        (store, round): (&Store, &RoundStart),
        (steps, views): (&Steps, &OffsetViews),
        saved: Option<&Checkpoint>,
        deleted: &BTreeSet<Partition>,
    ) -> Result<Checkpoint, RoundError> {
        for entry in store.take_journal(round).await?.ok_or(RoundError::Overtaken)? {
            self.follower.apply(entry);
        }
        self.follower.retain(|of| !matches!(steps.get(of), None | Some(CommitStep::Open(..))));

        let (mut next, mut has_missed) = (saved.cloned().unwrap_or_default(), false);
        for (partition, step) in steps {
            let state = match (step, views.stored(partition)) {
                (CommitStep::Open(state, _), _) => Some(Arc::new((**state).clone())),
                (CommitStep::Commit, Some(stored)) => {
                    let saved = next.partition(partition).map(|saved| saved.unfinished.recency());
                    let state = self.follower.state(partition, stored);
                    has_missed |= state.is_none() && saved < Some(stored.recency());
                    state
                }
                _ => None,
            };
            next.partitions.extend(state.map(|state| (partition.clone(), state)));
        }
        // A topic that has left the settings may come back, and then needs what its commit lacks.
        next.partitions.retain(|partition, state| {
            steps.contains_key(partition)
                || !(deleted.contains(partition) || state.is_only_a_position())
        });

        if !has_missed {
            self.asked_at = None;
        } else if self.asked_at.is_none_or(|asked| asked.elapsed() >= ASK_INTERVAL) {
            store.post_events(&[JournalMissed]).await?;
            self.asked_at = Some(Instant::now());
        }
        Ok(next)
    }
}
