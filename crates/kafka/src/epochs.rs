//! Asks where a leader epoch ends in a log, which shows whether a later leader has truncated it.
//!
//! librdkafka has no call for that. But it checks a position that has a leader epoch, and names the
//! epoch's end if the position lies beyond it. So a reader is sent to one beyond any log's end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use offramp_config::Kafka;
use offramp_core::{Offset, Partition};
use tokio::time::{Instant, sleep};

use crate::admin::AdminClient;
use crate::{Error, ReadItem, Reader};

const BEYOND_ANY_END: Offset = 1 << 62;
const POLL: Duration = Duration::from_millis(5);

/// For each partition, the offset after its last record of that leader epoch or an earlier one. It
/// is `None` if the leader does not know the epoch. Partitions whose leader did not answer are left
/// out. librdkafka requires a `group`, but it is never joined.
pub async fn epoch_ends(
    kafka: &Kafka,
    group: &str,
    epochs: &BTreeMap<Partition, i32>,
) -> Result<BTreeMap<Partition, Option<Offset>>, Error> {
    let mut ends = BTreeMap::new();
    if epochs.is_empty() {
        return Ok(ends);
    }
    let mut reader = Reader::new(kafka, group, usize::MAX, Arc::default())?;
    reader.start_at_end(epochs.keys())?;
    let (mut unasked, deadline) = (epochs.clone(), Instant::now() + AdminClient::TIMEOUT);
    while ends.len() < epochs.len() && Instant::now() < deadline {
        // A seek is refused until librdkafka has carried out the assignment.
        unasked.retain(|partition, epoch| !reader.seek(partition, BEYOND_ANY_END, *epoch));
        while let Some(partition) = reader.next_partition() {
            reader.read(|item| {
                if let ReadItem::OutOfRange { epoch_end } = item {
                    ends.insert(partition.clone(), epoch_end);
                }
                true
            });
        }
        sleep(POLL).await;
    }
    // Closing a consumer blocks, and nothing depends on it.
    std::thread::spawn(|| drop(reader));
    Ok(ends)
}
