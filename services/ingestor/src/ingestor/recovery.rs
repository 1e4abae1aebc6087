//! Lets a partition go on whose reader has stopped because the log has changed: retention has
//! overtaken its cursor or a sweep, or it has a new leader.
//!
//! A log that was truncated is for the committer to repair. Its reader is only tried again at the
//! next check.

use std::collections::BTreeMap;

use offramp_core::{Offset, Offsets, Partition};
use offramp_kafka::{Bound, CompactedTopic, Error};
use offramp_protocol::{Code, ParkedCopy, Problem, Stored};
use tracing::{info, warn};

use super::IngestorService;
use crate::ingest::PartitionIngest;

/// How many bytes of copies are held at once. The topic is read again for the rest.
const COPIES_BYTES: usize = 64 << 20;

/// The copies of a partition's expired records, and the offset below which none is left out.
type Copies = (BTreeMap<Offset, ParkedCopy>, Offset);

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
        let next = |ingest: &PartitionIngest| Some(ingest.cursor.next());
        let found =
            self.find_copies(&out_of_range, next, |ingest, at| at >= ingest.cursor.next()).await;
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
        let next = |ingest: &PartitionIngest| Some(ingest.sweeps.next()?.0);
        let found = self.find_copies(&new, next, |ingest, at| ingest.sweeps.wants(at)).await;
        let goes_on = !found.is_empty();
        for (partition, (copies, end)) in found {
            let Some(ingest) = self.ingests.get_mut(&partition) else { continue };
            let lost = ingest.sweeps.use_copies(copies, end);
            self.problems.sweeps_out_of_range.remove(&partition);
            self.report_lost(&partition, &lost).await;
        }
        goes_on
    }

    /// The wanted copies of those partitions whose `next` offset lies before the start of the log.
    async fn find_copies(
        &mut self,
        partitions: &[Partition],
        next: impl Fn(&PartitionIngest) -> Option<Offset>,
        is_wanted: impl Fn(&PartitionIngest, Offset) -> bool + Sync,
    ) -> BTreeMap<Partition, Copies> {
        let mut starts = self.cluster.offsets(partitions, Bound::Start).await.unwrap_or_default();
        starts
            .retain(|of, start| self.ingests.get(of).and_then(&next).is_some_and(|at| at < *start));
        let mut found = BTreeMap::from_iter(
            starts.into_iter().map(|(of, start)| (of, (BTreeMap::new(), start))),
        );
        if found.is_empty() {
            return found;
        }
        match self.read_copies(&mut found, is_wanted).await {
            // The committer cannot have made copies in a topic that something else uses.
            Ok(()) | Err(Error::InOtherUse { .. }) => {}
            Err(error) => {
                let why =
                    format!("its parked messages are in {}, and {error}", self.queue.parked_topic);
                found.keys().for_each(|partition| self.problems.fail(partition, why.clone()));
                return BTreeMap::new();
            }
        }
        for (partition, (copies, _)) in &found {
            self.problems.clear(partition);
            if !copies.is_empty() {
                info!(
                    messages = copies.len(),
                    "reading expired records of {partition} from their copies"
                );
            }
        }
        found
    }

    /// Fills in the copies below each partition's offset, which it lowers if there are too many.
    async fn read_copies(
        &self,
        found: &mut BTreeMap<Partition, Copies>,
        is_wanted: impl Fn(&PartitionIngest, Offset) -> bool + Sync,
    ) -> Result<(), Error> {
        let topic = CompactedTopic::parked(self.cluster, self.queue);
        // A user with no permission at all on the topic has made no copies. With any other failure
        // the partition waits, since going on would give up the messages for good.
        let extent = match topic.extent().await {
            Err(Error::Denied { .. }) => return Ok(()),
            Ok(extent) if extent.is_empty() => return Ok(()),
            extent => extent?,
        };
        let (mut unreadable, mut bytes) = (None, 0);
        let size = |copy: &ParkedCopy| copy.payload.len() + size_of::<ParkedCopy>();
        let visit = |_, key: &[u8], value: Option<&[u8]>| {
            let Some((partition, offset)) = ParkedCopy::decode_key(key) else { return false };
            let Some((copies, end)) = found.get_mut(&partition) else { return true };
            let ingest = &self.ingests[&partition];
            if offset >= *end || !is_wanted(ingest, offset) {
                return true;
            }
            bytes -= copies.remove(&offset).as_ref().map_or(0, size);
            match value.map(ParkedCopy::decode) {
                Some(Ok(copy)) if !copy.topic_id.contradicts(ingest.cursor.topic_id) => {
                    bytes += size(&copy);
                    copies.insert(offset, copy);
                }
                Some(Err(error @ offramp_protocol::Error::Newer { .. })) => {
                    unreadable = Some(error)
                }
                _ => {}
            }
            while bytes > COPIES_BYTES
                && copies.len() > 1
                && let Some((_, last)) = copies.pop_last()
            {
                let kept = copies.last_key_value().map_or(0, |(offset, _)| offset + 1);
                (bytes, *end) = (bytes - size(&last), last.message.covers_from.max(kept));
            }
            true
        };
        topic.read(&self.cx.config.kafka, &extent, visit).await?;
        let failure = |error: offramp_protocol::Error| Error::Other {
            what: "reading them".to_owned(),
            reason: error.to_string(),
        };
        unreadable.map(failure).map_or(Ok(()), Err)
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
