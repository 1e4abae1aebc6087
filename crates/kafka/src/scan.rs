//! Reading a whole topic once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use offramp_config::Kafka;
use offramp_core::{Offset, Partition};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::{Bound, Cluster, Error, FetchedRecord, Item, Reader};

/// How long nothing may arrive before the scan fails.
const SILENCE: Duration = Duration::from_secs(20);

/// The offsets that each partition of a topic held at one moment.
pub type OffsetRanges = BTreeMap<Partition, Range<Offset>>;

impl Cluster {
    /// Empty if the topic does not exist.
    pub async fn extent(&self, topic: &str) -> Result<OffsetRanges, Error> {
        let partitions = match self.topic(topic).await {
            Err(Error::UnknownTopic { .. }) => return Ok(OffsetRanges::new()),
            catalog => catalog?.list(),
        };
        let (starts, ends) = tokio::try_join!(
            self.offsets(&partitions, Bound::Start),
            self.offsets(&partitions, Bound::StableEnd)
        )?;
        let range = |partition: Partition| match (starts.get(&partition), ends.get(&partition)) {
            (Some(&start), Some(&end)) => Ok((partition, start..end)),
            _ => Err(failed(&partition, "its leader did not answer; try again")),
        };
        partitions.into_iter().map(range).collect()
    }
}

/// A reader of an [`OffsetRanges`].
pub struct Scan {
    /// Made only if there is something to read.
    reader: Option<Reader>,
    arrived: Arc<Notify>,
    left: OffsetRanges,
}

impl Scan {
    /// `group` is only named, never joined.
    pub fn new(kafka: &Kafka, group: &str, extent: &OffsetRanges) -> Result<Self, Error> {
        let mut scan = Self { reader: None, arrived: Arc::default(), left: extent.clone() };
        scan.left.retain(|_, range| !range.is_empty());
        if !scan.left.is_empty() {
            let starts = scan.left.iter().map(|(partition, left)| (partition.clone(), left.start));
            let reader = scan.reader.insert(Reader::new(kafka, group, 1, scan.arrived.clone())?);
            reader.start(&starts.collect::<Vec<_>>())?;
        }
        Ok(scan)
    }

    /// How many offsets are still to be read.
    pub fn left(&self) -> u64 {
        self.left.values().map(|range| range.end.abs_diff(range.start)).sum()
    }

    /// Hands over the next records, up to `most`. False once there are no more.
    pub async fn read(
        &mut self,
        most: usize,
        mut visit: impl FnMut(&Partition, &FetchedRecord),
    ) -> Result<bool, Error> {
        let (Some(reader), began) = (&mut self.reader, Instant::now()) else { return Ok(false) };
        let mut complaint = "the broker sends nothing; try again".to_owned();
        // Reading never blocks, so others get their turn here.
        tokio::task::yield_now().await;
        while let Some(awaited) = self.left.keys().next() {
            if began.elapsed() > SILENCE {
                return Err(failed(awaited, &complaint));
            }
            let Some(partition) = reader.next_partition() else {
                let _ = timeout(Duration::from_millis(100), self.arrived.notified()).await;
                continue;
            };
            let Some(left) = self.left.get_mut(&partition) else {
                reader.read(|_| true);
                continue;
            };
            let (from, mut count, mut gone) = (left.start, 0, false);
            reader.read(|item| {
                match item {
                    Item::Record(record) => {
                        if left.contains(&record.offset()) {
                            visit(&partition, record);
                        }
                        left.start = left.start.max(record.offset() + 1);
                    }
                    Item::End(offset) => left.start = left.start.max(offset),
                    Item::OutOfRange { .. } => gone = true,
                    Item::Failed(why) => complaint = why,
                }
                count += 1;
                count < most
            });
            if gone {
                return Err(failed(&partition, "records were deleted meanwhile; try again"));
            }
            if left.start > from {
                self.left.retain(|_, left| !left.is_empty());
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        // Closing a consumer blocks, and nothing depends on it.
        if let (Some(reader), Ok(runtime)) =
            (self.reader.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn_blocking(|| drop(reader));
        }
    }
}

fn failed(partition: &Partition, reason: &str) -> Error {
    Error::Other { what: format!("reading {partition}"), reason: reason.to_owned() }
}
