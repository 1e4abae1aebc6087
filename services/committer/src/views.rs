//! Reads the two views of a queue's offsets that each round of the committer compares: the group's
//! commits in Kafka, and the partitions' progress in Redis.

use std::collections::BTreeMap;

use offramp_core::{
    Commit, CommitMetadata, Offset, Partition, PauseHistory, Progress, UnfinishedOffsets,
};
use offramp_kafka::GroupOffset;
use offramp_protocol::{Code, Problem, decode_metadata};

use crate::CommitterService;
use crate::round::RoundError;

pub(crate) struct OffsetViews {
    pub commits: BTreeMap<Partition, Commit>,
    pub progress: BTreeMap<Partition, Progress>,
}

impl OffsetViews {
    /// Reads Kafka before Redis. A commit is never ahead of progress that is read after it, so one
    /// that is ahead shows that Redis has lost state.
    pub async fn read(
        committer: &CommitterService,
        partitions: &[Partition],
    ) -> Result<Self, RoundError> {
        let commits = Self::read_commits(committer, partitions).await?;
        let progress = committer.store.progress().await?.into_iter();
        Ok(Self { commits, progress: progress.map(|of| (of.partition.clone(), of)).collect() })
    }

    pub async fn read_commits(
        committer: &CommitterService,
        partitions: &[Partition],
    ) -> Result<BTreeMap<Partition, Commit>, RoundError> {
        let CommitterService { store, queue, cluster, .. } = committer;
        let decode =
            |(partition, GroupOffset { offset, metadata })| match decode_metadata(&metadata) {
                Err(error @ offramp_protocol::Error::Newer { .. }) => {
                    let remedy = "upgrade the committer";
                    Err(Problem::new(Code::CommitFailing, store.now(), error.to_string(), remedy)
                        .into())
                }
                // If the metadata is unreadable, the committed offset is still valid.
                metadata => Ok((partition, Commit { offset, metadata: metadata.ok().flatten() })),
            };
        cluster.committed(&queue.group, partitions).await?.into_iter().map(decode).collect()
    }

    /// The partition's unfinished offsets in Redis.
    pub fn stored(&self, partition: &Partition) -> Option<&UnfinishedOffsets> {
        self.progress.get(partition).map(|progress| &progress.unfinished)
    }

    pub fn metadata(&self, partition: &Partition) -> Option<&CommitMetadata> {
        self.commits.get(partition)?.metadata.as_ref()
    }

    /// If any commit says that the queue has a checkpoint: from where to look for it.
    pub fn named_checkpoint(&self) -> Option<Offset> {
        self.all_metadata().filter_map(|metadata| metadata.checkpoint).max()
    }

    /// What the commits say of pauses, all together.
    pub fn pauses(&self) -> PauseHistory {
        let mut pauses = PauseHistory::default();
        self.all_metadata().for_each(|metadata| pauses.merge(&metadata.pauses));
        pauses
    }

    fn all_metadata(&self) -> impl Iterator<Item = &CommitMetadata> {
        self.commits.values().filter_map(|commit| commit.metadata.as_ref())
    }
}
