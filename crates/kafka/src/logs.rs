//! Looks up offsets in partitions' logs: where they start, where they end, and where a given time
//! falls. Seeks, lag figures and the opening of partitions depend on these.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use offramp_core::{Offset, Partition};
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;

use crate::admin::{AdminClient, partition_list, slice, text};
use crate::{Cluster, Error};

const NO_SUCH_RECORD: Offset = -1;

/// A place in a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Start,
    /// The last stable offset. An open transaction hides all later records from consumers.
    StableEnd,
    /// The high watermark.
    End,
    /// The first record at or after this time in milliseconds since 1970, if there is one.
    Time(i64),
    /// Like `Time`, but the record may lie in or after an open transaction.
    UnstableTime(i64),
}

/// An offset, and the epoch of the leader that gave it.
pub type ListedOffset = (Offset, Option<i32>);

impl Cluster {
    /// The offset of `bound` in each partition. Partitions whose leader did not answer are left
    /// out. The call fails if no leader answered or, in a search by time, if any did not.
    pub async fn offsets(
        &self,
        partitions: &[Partition],
        bound: Bound,
    ) -> Result<BTreeMap<Partition, Offset>, Error> {
        let listed = self.offsets_with_epochs(partitions, bound).await?;
        Ok(listed.into_iter().map(|(partition, (offset, _))| (partition, offset)).collect())
    }

    /// Like [`Self::offsets`], with each leader's epoch. A leader that has been replaced may still
    /// answer with its old end offset, and only its old epoch shows that.
    pub async fn offsets_with_epochs(
        &self,
        partitions: &[Partition],
        bound: Bound,
    ) -> Result<BTreeMap<Partition, ListedOffset>, Error> {
        if partitions.is_empty() {
            return Ok(BTreeMap::new());
        }
        let partitions = partitions.to_vec();
        let list = move |admin: &AdminClient| {
            let listed = admin
                .list_offsets(&Vec::from_iter(partitions.into_iter().map(|of| (of, bound))))?;
            Ok(listed.into_iter().map(|(partition, (offset, _))| (partition, offset)).collect())
        };
        self.run_blocking(list).await
    }
}

impl AdminClient {
    /// Each offset comes with the timestamp of its record, in a search by time. The bounds must
    /// all be of one kind.
    pub fn list_offsets(
        &self,
        bounds: &[(Partition, Bound)],
    ) -> Result<BTreeMap<Partition, (ListedOffset, i64)>, Error> {
        const WHAT: &str = "listing offsets";
        use sys::rd_kafka_IsolationLevel_t as IsolationLevel;
        let Some(&(_, bound)) = bounds.first() else { return Ok(BTreeMap::new()) };
        let level = match bound {
            Bound::StableEnd | Bound::Time(_) => {
                IsolationLevel::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED
            }
            _ => IsolationLevel::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED,
        };
        let list =
            partition_list(bounds.iter().map(|(of, bound)| (of, *bound)), |element, bound| {
                element.offset = match bound {
                    Bound::Start => -2,
                    Bound::End | Bound::StableEnd => -1,
                    Bound::Time(millis) | Bound::UnstableTime(millis) => millis.max(0),
                };
            });
        let (mut offsets, mut failure) = (BTreeMap::new(), None);
        // SAFETY: the request copies the list, and the results live as long as the event.
        unsafe {
            let event = self.request(WHAT, |client, options, queue| {
                sys::rd_kafka_AdminOptions_set_isolation_level(options, level);
                sys::rd_kafka_ListOffsets(client, list.0, options, queue);
            })?;
            let mut count = 0;
            let result = sys::rd_kafka_event_ListOffsets_result(event.0);
            let first = sys::rd_kafka_ListOffsets_result_infos(result, &raw mut count);
            for &info in slice(first, count) {
                let element = &*sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info);
                match element.err.into() {
                    RDKafkaErrorCode::NoError if element.offset == NO_SUCH_RECORD => {}
                    // When a leader does not answer, librdkafka drops the error and leaves a
                    // negative placeholder as the offset.
                    RDKafkaErrorCode::NoError if element.offset < 0 => {
                        self.replace_if_stale(RDKafkaErrorCode::OperationTimedOut);
                        failure = Some(RDKafkaErrorCode::OperationTimedOut);
                    }
                    RDKafkaErrorCode::NoError => {
                        let epoch = sys::rd_kafka_topic_partition_get_leader_epoch(element);
                        offsets.insert(
                            Partition::new(text(element.topic), element.partition),
                            (
                                (element.offset, (epoch >= 0).then_some(epoch)),
                                sys::rd_kafka_ListOffsetsResultInfo_timestamp(info),
                            ),
                        );
                    }
                    code => {
                        self.replace_if_stale(code);
                        failure = Some(code);
                    }
                }
            }
        }
        // In a search by time, a partition that is left out means "no such record", so a failure of
        // any one partition must fail the call.
        failure
            .filter(|_| {
                offsets.is_empty() || matches!(bound, Bound::Time(_) | Bound::UnstableTime(_))
            })
            .map_or(Ok(offsets), |code| Err(self.error(WHAT, code, "")))
    }
}
