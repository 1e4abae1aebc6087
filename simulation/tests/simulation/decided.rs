//! What had been decided at a quiet moment. No later loss of Redis may undo any of it.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    Disposition, Offset, Partition, PartitionCheckpoint, Pauses, RetryState, RunEntry, Timestamp,
    UnfinishedOffsets,
};
use offramp_simulation::RedisModel;

#[derive(Default)]
pub struct Decided {
    pub finished: BTreeSet<(Partition, Offset)>,
    pub histories: BTreeMap<(Partition, Offset), RetryState>,
    /// The paused parts, unless an operator has changed them since. Nothing is claimed if the whole
    /// queue was paused.
    pub pauses: Option<(bool, Pauses)>,
}

impl Decided {
    /// Notes the histories and pauses that Redis holds now.
    pub fn note(&mut self, redis: &RedisModel) {
        for batch in redis.batches.values() {
            for entry in batch.unfinished() {
                let history =
                    batch.state.as_ref().and_then(|of| of.retry_states.get(&entry.ordinal));
                let address = (batch.index.partition.clone(), entry.offset);
                self.histories.extend(history.map(|history| (address, history.clone())));
            }
        }
        for page in redis.pages.values() {
            let histories = page.histories.iter();
            self.histories
                .extend(histories.map(|(&at, of)| ((page.partition.clone(), at), of.clone())));
        }
        self.pauses = Some((redis.paused, redis.pauses.clone()));
    }

    /// Notes a commit that was made while the checkpoint could not be written. If Redis has lost its
    /// state since that checkpoint, a further loss repeats what the commit had no room to list.
    pub fn committed_alone(
        &mut self,
        partition: &Partition,
        committed: &UnfinishedOffsets,
        saved: Option<&PartitionCheckpoint>,
    ) {
        let restarts = |of: &UnfinishedOffsets| of.version / UnfinishedOffsets::RESTART_STEP;
        if let Some(saved) = saved.filter(|of| restarts(&of.unfinished) < restarts(committed)) {
            let repeats = |(of, offset): &(Partition, Offset)| {
                of == partition
                    && committed.contains(*offset)
                    && !saved.unfinished.contains(*offset)
            };
            self.finished.retain(|address| !repeats(address));
            self.histories.retain(|address, _| !repeats(address));
        }
    }

    /// Checks a message that is handed to a handler, and returns whether it had a history.
    pub fn check_claim(
        &self,
        (address, entry): (&(Partition, Offset), &RunEntry),
        (was_commanded, now): (bool, Timestamp),
        redis: &RedisModel,
    ) -> bool {
        assert!(
            !self.finished.contains(address),
            "{address:?} runs although Kafka knew it finished"
        );
        let pauses = (redis.paused, redis.pauses.clone());
        assert!(self.pauses.as_ref().is_none_or(|saved| *saved == pauses), "the pauses were lost");
        let Some(history) = self.histories.get(address).filter(|_| !was_commanded) else {
            return false;
        };
        assert_eq!(history.disposition, Disposition::Run, "{address:?} was held or given up");
        assert!(entry.attempt > history.attempts, "{address:?} has lost attempts of {history:?}");
        assert!(history.due <= now, "{address:?} runs before its retry is due");
        true
    }
}
