//! Reads the two views of a queue's offsets that each round of the committer compares: the group's
//! commits in Kafka, and the unfinished offsets in Redis.

use std::collections::BTreeMap;

use offramp_core::{Commit, CommittedOffset, Delivery, Offset, Partition, UnfinishedOffsets};
use offramp_kafka::GroupOffset;
use offramp_protocol::{Code, Problem, decode_metadata, fit_metadata};

use crate::CommitterService;
use crate::round::RoundError;

pub(crate) struct OffsetViews {
    pub commits: BTreeMap<Partition, Commit>,
    /// The unfinished offsets in Redis, shortened to fit into a commit's metadata.
    pub stored: BTreeMap<Partition, UnfinishedOffsets>,
    /// Under at-most-once, the commits that the prioritizer knows of.
    pub known_commits: BTreeMap<Partition, Offset>,
    /// Under at-most-once, the partitions whose next message waits for a commit.
    pub awaiting_commit: Vec<Partition>,
}

impl OffsetViews {
    /// Reads Kafka before Redis. A commit is never ahead of progress that is read after it, so one
    /// that is ahead shows that Redis has lost state.
    pub async fn read(
        committer: &CommitterService,
        partitions: &[Partition],
        metadata_limit: usize,
    ) -> Result<Self, RoundError> {
        let CommitterService { store, queue, cluster, .. } = committer;
        let mut views = Self {
            commits: BTreeMap::new(),
            stored: BTreeMap::new(),
            known_commits: BTreeMap::new(),
            awaiting_commit: Vec::new(),
        };
        for (partition, GroupOffset { offset, metadata }) in
            cluster.committed(&queue.group, partitions).await?
        {
            let metadata = match decode_metadata(&metadata) {
                Err(error @ offramp_protocol::Error::Newer { .. }) => {
                    let remedy = "upgrade the committer";
                    return Err(Problem::new(
                        Code::CommitFailing,
                        store.now(),
                        error.to_string(),
                        remedy,
                    )
                    .into());
                }
                // If the metadata is unreadable, the committed offset is still valid.
                metadata => metadata.ok().flatten(),
            };
            views.commits.insert(partition, Commit { offset, metadata });
        }
        for mut progress in store.progress().await? {
            let partition = progress.partition.clone();
            if queue.delivery == Delivery::AtMostOnce {
                progress.keep_ahead_of(views.commits.get(&partition));
                let passed = progress.unfinished.committed_ahead.min(progress.confirmed_commit);
                if progress.holder.is_some_and(|holder| holder.offset >= passed) {
                    views.awaiting_commit.push(partition.clone());
                }
                views.known_commits.insert(partition.clone(), progress.confirmed_commit);
            }
            fit_metadata(&queue.name, &mut progress.unfinished, metadata_limit);
            views.stored.insert(partition, progress.unfinished);
        }
        Ok(views)
    }

    /// Under at-most-once, the commits that the prioritizer has not heard of yet. For each
    /// partition in `confirmed`, Kafka must have confirmed the offsets in `stored`.
    pub fn new_commits<'a>(
        &self,
        confirmed: impl Iterator<Item = &'a Partition>,
    ) -> Vec<CommittedOffset> {
        let if_new = |partition: &Partition| {
            let (stored, known) =
                (self.stored.get(partition)?, *self.known_commits.get(partition)?);
            let (generation, offset) = (stored.generation, stored.commit());
            (offset > known).then(|| CommittedOffset {
                partition: partition.clone(),
                generation,
                offset,
            })
        };
        confirmed.filter_map(if_new).collect()
    }
}
