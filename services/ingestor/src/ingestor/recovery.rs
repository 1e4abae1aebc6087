//! Lets a partition go on whose reader has stopped because the log has changed: retention has
//! overtaken its cursors (the offsets still to be staged), or it has a new leader.
//!
//! A log that was truncated is for the committer to repair. Its reader is only tried again at the
//! next check.

use std::collections::BTreeMap;

use offramp_core::{Offset, Offsets, Partition};
use offramp_kafka::{Bound, CompactedTopic, Error};
use offramp_protocol::{Code, ParkedCopy, Problem, Stored};
use tracing::{info, warn};

use super::IngestorService;

type Copies = BTreeMap<Partition, BTreeMap<Offset, ParkedCopy>>;

impl IngestorService<'_> {
    /// Returns whether any partition can now go on.
    pub(super) async fn recover(&mut self) -> bool {
        let stop = self.cx.stop.clone();
        let recovering = async { self.check_new_leaders().await | self.pass_expired().await };
        stop.run_until_cancelled(recovering).await.unwrap_or(false)
    }

    /// Asks each new leader whether it has all that was read before.
    async fn check_new_leaders(&mut self) -> bool {
        let new_leaders = std::mem::take(&mut self.problems.new_leaders);
        let read_end = |partition: &Partition| self.ingests.get(partition)?.cursors.read_end;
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
        let mut starts =
            self.cluster.offsets(&out_of_range, Bound::Start).await.unwrap_or_default();
        starts.retain(|of, start| {
            self.ingests.get(of).is_some_and(|it| it.cursors.slowest() < *start)
        });
        if starts.is_empty() {
            return false;
        }
        let mut all_copies = match self.read_copies(&starts).await {
            Ok(copies) => copies,
            // The committer cannot have made copies there.
            Err(Error::InOtherUse { .. }) => Copies::new(),
            Err(error) => {
                let why =
                    format!("its parked messages are in {}, and {error}", self.queue.parked_topic);
                starts.keys().for_each(|partition| self.problems.fail(partition, why.clone()));
                return false;
            }
        };
        for (partition, log_start) in starts {
            let Some(ingest) = self.ingests.get_mut(&partition) else { continue };
            let copies = all_copies.remove(&partition).unwrap_or_default();
            let lost = ingest.cursors.lost_below(log_start, copies.values().map(|of| &of.message));
            if !copies.is_empty() {
                info!(
                    messages = copies.len(),
                    "staging expired records of {partition} from their copies"
                );
            }
            ingest.expired = Some((copies.into_values().collect(), log_start));
            self.problems.clear(&partition);
            self.touched.insert(partition.clone());
            self.report_lost(&partition, &lost).await;
            self.restoring.insert(partition);
        }
        true
    }

    /// The copies of the records that lie between the cursors and these starts of the logs.
    async fn read_copies(&self, starts: &BTreeMap<Partition, Offset>) -> Result<Copies, Error> {
        let (topic, mut copies) = (CompactedTopic::parked(self.cluster, self.queue), Copies::new());
        // A user with no permission at all on the topic has made no copies. With any other failure
        // the partition waits, since going on would give up the messages for good.
        let extent = match topic.extent().await {
            Err(Error::Denied { .. }) => return Ok(copies),
            Ok(extent) if extent.is_empty() => return Ok(copies),
            extent => extent?,
        };
        let mut unreadable = None;
        let visit = |_, key: &[u8], value: Option<&[u8]>| {
            let Some((partition, offset)) = ParkedCopy::decode_key(key) else { return false };
            if let Some(start) = starts.get(&partition)
                && let cursors = &self.ingests[&partition].cursors
                && (cursors.slowest()..*start).contains(&offset)
            {
                let of_partition = copies.entry(partition).or_default();
                of_partition.remove(&offset);
                match value.map(ParkedCopy::decode) {
                    Some(Ok(copy)) if !copy.topic_id.contradicts(cursors.topic_id) => {
                        of_partition.insert(offset, copy);
                    }
                    Some(Err(error @ offramp_protocol::Error::Newer { .. })) => {
                        unreadable = Some(error)
                    }
                    _ => {}
                }
            }
            true
        };
        topic.read(&self.cx.config.kafka, &extent, visit).await?;
        let failure = |error: offramp_protocol::Error| Error::Other {
            what: "reading them".to_owned(),
            reason: error.to_string(),
        };
        unreadable.map(failure).map_or(Ok(copies), Err)
    }

    async fn report_lost(&self, partition: &Partition, lost: &Offsets) {
        let Some((from, end)) = lost.first().zip(lost.edges().last()) else { return };
        let message = format!(
            "Kafka deleted {} records of {partition}, from offset {from} to {}, before they were read",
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
