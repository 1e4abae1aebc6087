//! What the group and Redis each say of the queue's partitions.

use std::collections::BTreeMap;

use offramp_core::{Commit, CommittedOffset, Delivery, Offset, Partition, UnfinishedOffsets};
use offramp_kafka::GroupOffset;
use offramp_protocol::{Code, Problem, decode_metadata, fit_metadata};

use crate::Committer;
use crate::round::RoundError;

pub(crate) struct OffsetViews {
    pub commits: BTreeMap<Partition, Commit>,
    /// What Redis has, in the form in which it would be committed.
    pub stored: BTreeMap<Partition, UnfinishedOffsets>,
    /// Under at-most-once, the commits that the prioritizer knows of.
    pub known_commits: BTreeMap<Partition, Offset>,
    /// Under at-most-once, the partitions whose next message waits for a commit.
    pub awaiting_commit: Vec<Partition>,
}

impl OffsetViews {
    /// Kafka first: a commit is never ahead of the progress that is read after it.
    pub async fn read(
        committer: &Committer,
        partitions: &[Partition],
        metadata_limit: usize,
    ) -> Result<Self, RoundError> {
        let Committer { store, queue, cluster, .. } = committer;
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
                // Without a readable mark the offset still holds.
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

    /// Under at-most-once, the commits of these partitions that the prioritizer has yet to hear of.
    /// Kafka must have confirmed what is stored of them.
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
