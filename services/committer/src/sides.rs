//! What the group and Redis each say of the queue's partitions.

use std::collections::BTreeMap;

use offramp_core::{Commit, Delivery, Offset, Partition, Standing};
use offramp_kafka::GroupOffset;
use offramp_protocol::{Code, Problem, decode_mark, fit_mark};

use crate::Committer;
use crate::round::Halt;

pub(crate) struct Sides {
    pub commits: BTreeMap<Partition, Commit>,
    /// What Redis has, in the form in which it would be committed.
    pub stored: BTreeMap<Partition, Standing>,
    /// Under at-most-once, the commits that the prioritizer knows of.
    pub released: BTreeMap<Partition, Offset>,
    /// Under at-most-once, the partitions whose next message waits for a commit.
    pub withholding: Vec<Partition>,
}

impl Sides {
    /// Kafka first: a commit is never ahead of the progress that is read after it.
    pub async fn read(
        committer: &Committer,
        partitions: &[Partition],
        mark_limit: usize,
    ) -> Result<Self, Halt> {
        let Committer { store, queue, cluster, .. } = committer;
        let mut sides = Self {
            commits: BTreeMap::new(),
            stored: BTreeMap::new(),
            released: BTreeMap::new(),
            withholding: Vec::new(),
        };
        for (partition, GroupOffset { offset, metadata }) in
            cluster.committed(&queue.group, partitions).await?
        {
            let mark = match decode_mark(&metadata) {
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
                mark => mark.ok().flatten(),
            };
            sides.commits.insert(partition, Commit { offset, mark });
        }
        for progress in store.progress().await? {
            let (partition, mut standing) = (progress.partition, progress.standing);
            if queue.delivery == Delivery::AtMostOnce {
                // A new prioritizer does not know how far its predecessor had the commit go.
                let ours = sides.commits.get(&partition).and_then(|commit| commit.mark.as_ref());
                let same = ours
                    .map(|mark| &mark.standing)
                    .filter(|ours| ours.generation == standing.generation);
                standing.ahead = standing.ahead.max(same.map_or(0, |ours| ours.ahead));
                if progress
                    .holder
                    .is_some_and(|holder| holder.offset >= standing.ahead.min(progress.released))
                {
                    sides.withholding.push(partition.clone());
                }
                sides.released.insert(partition.clone(), progress.released);
            }
            fit_mark(&queue.name, &mut standing, mark_limit);
            sides.stored.insert(partition, standing);
        }
        Ok(sides)
    }

    /// Under at-most-once, the generation and commit of each of these partitions, where that is
    /// news to the prioritizer. Kafka must have confirmed what is stored of them.
    pub fn releases<'a>(
        &self,
        confirmed: impl Iterator<Item = &'a Partition>,
    ) -> Vec<(Partition, u32, Offset)> {
        let release = |partition: &Partition| {
            let (standing, released) =
                (self.stored.get(partition)?, *self.released.get(partition)?);
            (standing.commit() > released)
                .then(|| (partition.clone(), standing.generation, standing.commit()))
        };
        confirmed.filter_map(release).collect()
    }
}
