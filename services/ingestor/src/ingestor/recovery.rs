//! Lets a partition go on whose reader has stopped because the log has changed: retention has
//! overtaken its cursor or a sweep, or it has a new leader.
//!
//! A log that was truncated is for the committer to repair. Its reader is only tried again at the
//! next check.

use std::collections::BTreeMap;

use offramp_core::{Offset, Offsets, Partition};
use offramp_kafka::Bound;
use offramp_protocol::{Code, Problem};
use tracing::{info, warn};

use super::IngestorService;
use crate::copies::Copies;
use crate::ingest::PartitionIngest;

impl IngestorService<'_> {
    /// Returns whether any partition can now go on.
    pub(super) async fn recover(&mut self) -> bool {
        let stop = self.cx.stop.clone();
        let recovering = async {
            self.check_new_leaders().await | self.pass_expired().await | self.sweep_expired().await
        };
        stop.run_until_cancelled(recovering).await.unwrap_or(false)
    }

    /// Asks each new leader whether it has all that was read before.
    async fn check_new_leaders(&mut self) -> bool {
        let new_leaders = std::mem::take(&mut self.problems.new_leaders);
        let read_end = |partition: &Partition| self.ingests.get(partition)?.cursor.read_end;
        let read =
            BTreeMap::from_iter(new_leaders.keys().filter_map(|of| Some((of, read_end(of)?))));
        let epochs = read.iter().map(|(&of, read)| (of.clone(), read.leader_epoch)).collect();
        let ends =
            offramp_kafka::epoch_ends(&self.cx.config.kafka, &self.queue.ingest_group, &epochs);
        let mut goes_on = false;
        for (partition, end) in ends.await.unwrap_or_default() {
            if end.is_some_and(|end| end < read[&partition].offset) {
                self.redis.observe(self.store.request_commit().await);
            } else if let Some(ingest) = self.ingests.get_mut(&partition) {
                (ingest.checked_epoch, goes_on) = (Some(new_leaders[&partition]), true);
                self.touched.insert(partition);
            }
        }
        goes_on
    }

    /// Has the cursors that retention has overtaken move to the start of the log, by way of the
    /// copies of parked messages.
    async fn pass_expired(&mut self) -> bool {
        let out_of_range = std::mem::take(&mut self.problems.out_of_range);
        let found =
            self.find_copies(&out_of_range, |ingest, at| ingest.cursor.offsets.next_from(at)).await;
        let goes_on = !found.is_empty();
        for (partition, (copies, end)) in found {
            let Some(ingest) = self.ingests.get_mut(&partition) else { continue };
            let copied = copies.values().map(|copy| copy.message.covered()).collect();
            let lost = ingest.cursor.wanted_below(end).difference(&copied);
            ingest.expired = Some((copies.into_values().collect(), end));
            self.touched.insert(partition.clone());
            self.report_lost(&partition, &lost).await;
            self.restoring.insert(partition);
        }
        goes_on
    }

    /// Likewise for the sweeps that ask for records which retention has deleted.
    async fn sweep_expired(&mut self) -> bool {
        let mut new = Vec::new();
        for (partition, is_looked_into) in &mut self.problems.sweeps_out_of_range {
            new.extend((!std::mem::replace(is_looked_into, true)).then(|| partition.clone()));
        }
        let found = self.find_copies(&new, |ingest, at| ingest.sweeps.next_from(at)).await;
        let goes_on = !found.is_empty();
        for (partition, (copies, end)) in found {
            let Some(ingest) = self.ingests.get_mut(&partition) else { continue };
            let lost = ingest.sweeps.use_copies(copies, end);
            self.problems.sweeps_out_of_range.remove(&partition);
            self.report_lost(&partition, &lost).await;
        }
        goes_on
    }

    /// The first copies of those partitions that want offsets from before the start of their log. See
    /// [`crate::copies::CopyFinder::find`] for `next_wanted`.
    async fn find_copies(
        &mut self,
        partitions: &[Partition],
        next_wanted: impl Fn(&PartitionIngest, Offset) -> Option<Offset>,
    ) -> BTreeMap<Partition, Copies> {
        let (kafka, mut found) = (&self.cx.config.kafka, BTreeMap::new());
        for (partition, log_start) in
            self.cluster.offsets(partitions, Bound::Start).await.unwrap_or_default()
        {
            let is_behind =
                |ingest: &&PartitionIngest| next_wanted(ingest, 0).is_some_and(|at| at < log_start);
            let Some(ingest) = self.ingests.get(&partition).filter(is_behind) else { continue };
            let finding = async {
                self.copies.refresh(self.cluster, kafka).await?;
                let source = (&partition, ingest.cursor.topic_id);
                self.copies.find(kafka, source, log_start, |at| next_wanted(ingest, at)).await
            };
            match finding.await {
                Ok((copies, end)) => {
                    self.problems.clear(&partition);
                    if !copies.is_empty() {
                        info!(
                            messages = copies.len(),
                            "reading expired records of {partition} from their copies"
                        );
                    }
                    found.insert(partition, (copies, end));
                }
                // The partition waits, since going on would give up the messages for good.
                Err(error) => {
                    let why = format!(
                        "its parked messages are in {}, and {error}",
                        self.queue.parked_topic
                    );
                    self.problems.fail(&partition, why);
                }
            }
        }
        found
    }

    async fn report_lost(&self, partition: &Partition, lost: &Offsets) {
        let Some((from, end)) = lost.first().zip(lost.edges().last()) else { return };
        let message = format!(
            "Kafka deleted {} records of {partition}, from offset {from} to {}, before they were staged",
            lost.count_below(end),
            end - 1
        );
        let remedy =
            "they are gone; raise the topic's retention, or add workers so that the queue keeps up";
        warn!("{message}");
        let notice = Problem::new(Code::RetentionLoss, self.store.now(), message, remedy);
        self.redis.observe(self.store.notify(&notice.at(partition, from)).await);
    }
}
