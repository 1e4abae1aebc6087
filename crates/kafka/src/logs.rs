//! Where partitions start and end.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use offramp_core::{Offset, Partition};
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;

use crate::admin::{Admin, partition_list, slice, text};
use crate::{Cluster, Error};

const NO_SUCH_RECORD: Offset = -1;

/// A place in a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Start,
    /// The end of what may be read: an open transaction hides what lies behind it.
    StableEnd,
    /// The high watermark.
    End,
    /// The first record at or after these milliseconds since 1970, if there is one.
    Time(i64),
    /// The same, but it may lie in or behind an open transaction.
    UnstableTime(i64),
}

/// An offset, and the epoch of the leader that gave it.
pub type ListedOffset = (Offset, Option<i32>);

impl Cluster {
    /// That place in each partition. Those whose leader did not answer are left out, unless none did.
    pub async fn offsets(
        &self,
        partitions: &[Partition],
        bound: Bound,
    ) -> Result<BTreeMap<Partition, Offset>, Error> {
        let listed = self.offsets_with_epochs(partitions, bound).await?;
        Ok(listed.into_iter().map(|(partition, (offset, _))| (partition, offset)).collect())
    }

    /// A leader that has been replaced may still answer, with its old epoch and its old end.
    pub async fn offsets_with_epochs(
        &self,
        partitions: &[Partition],
        bound: Bound,
    ) -> Result<BTreeMap<Partition, ListedOffset>, Error> {
        if partitions.is_empty() {
            return Ok(BTreeMap::new());
        }
        let partitions = partitions.to_vec();
        self.ask(move |admin| admin.list_offsets(&partitions, bound)).await
    }
}

impl Admin {
    fn list_offsets(
        &self,
        partitions: &[Partition],
        bound: Bound,
    ) -> Result<BTreeMap<Partition, ListedOffset>, Error> {
        const WHAT: &str = "listing offsets";
        use sys::rd_kafka_IsolationLevel_t as Level;
        let (place, level) = match bound {
            Bound::Start => (-2, Level::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED),
            Bound::End => (-1, Level::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED),
            Bound::StableEnd => (-1, Level::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED),
            Bound::Time(millis) => (millis.max(0), Level::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED),
            Bound::UnstableTime(millis) => {
                (millis.max(0), Level::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED)
            }
        };
        let list = partition_list(
            partitions.iter().map(|partition| (partition, place)),
            |element, place| element.offset = place,
        );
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
                    // librdkafka drops the error of a leader that is silent, and leaves its preset.
                    RDKafkaErrorCode::NoError if element.offset < 0 => {
                        self.doubt(RDKafkaErrorCode::OperationTimedOut);
                        failure = Some(RDKafkaErrorCode::OperationTimedOut);
                    }
                    RDKafkaErrorCode::NoError => {
                        let epoch = sys::rd_kafka_topic_partition_get_leader_epoch(element);
                        offsets.insert(
                            Partition::new(text(element.topic), element.partition),
                            (element.offset, (epoch >= 0).then_some(epoch)),
                        );
                    }
                    code => {
                        self.doubt(code);
                        failure = Some(code);
                    }
                }
            }
        }
        // A search by time leaves out partitions with no such record, so it must hear from all.
        failure
            .filter(|_| {
                offsets.is_empty() || matches!(bound, Bound::Time(_) | Bound::UnstableTime(_))
            })
            .map_or(Ok(offsets), |code| Err(self.error(WHAT, code, "")))
    }
}
