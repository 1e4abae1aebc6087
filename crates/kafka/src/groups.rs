//! A consumer group's offsets and members, read and written from outside it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use offramp_core::{Offset, Partition};
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;

use crate::admin::{Admin, Owned, c_string, code_of, partition_list, slice, text};
use crate::{Cluster, Error};

/// A commit, with its metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupOffset {
    pub offset: Offset,
    pub metadata: Vec<u8>,
}

impl Cluster {
    /// The commits that the group has for these partitions.
    pub async fn committed(
        &self,
        group: &str,
        partitions: &[Partition],
    ) -> Result<BTreeMap<Partition, GroupOffset>, Error> {
        if partitions.is_empty() {
            return Ok(BTreeMap::new());
        }
        let (group, partitions) = (group.to_owned(), partitions.to_vec());
        self.ask(move |admin| admin.fetch_offsets(&group, &partitions)).await
    }

    /// Commits, and gives the partitions for which that failed.
    pub async fn commit(
        &self,
        group: &str,
        offsets: Vec<(Partition, GroupOffset)>,
    ) -> Result<BTreeMap<Partition, Error>, Error> {
        if offsets.is_empty() {
            return Ok(BTreeMap::new());
        }
        let group = group.to_owned();
        self.ask(move |admin| admin.alter_offsets(&group, &offsets)).await
    }

    /// The client id and host of each member.
    pub async fn members(&self, group: &str) -> Result<Vec<String>, Error> {
        let group = group.to_owned();
        self.ask(move |admin| admin.describe_group(&group)).await
    }
}

impl Admin {
    fn fetch_offsets(
        &self,
        group: &str,
        partitions: &[Partition],
    ) -> Result<BTreeMap<Partition, GroupOffset>, Error> {
        let what = format!("reading the offsets of group {group}");
        let list = partition_list(partitions.iter().map(|partition| (partition, ())), |_, ()| {});
        let mut commits = BTreeMap::new();
        // SAFETY: the request copies its arguments, and the results live as long as the event.
        unsafe {
            let request =
                sys::rd_kafka_ListConsumerGroupOffsets_new(c_string(group).as_ptr(), list.0);
            let mut request = Owned::new(request, sys::rd_kafka_ListConsumerGroupOffsets_destroy);
            let event = self.request_of_coordinator(&what, |client, options, queue| {
                sys::rd_kafka_ListConsumerGroupOffsets(
                    client,
                    &raw mut request.0,
                    1,
                    options,
                    queue,
                );
            })?;
            let mut count = 0;
            let result = sys::rd_kafka_event_ListConsumerGroupOffsets_result(event.0);
            let first =
                sys::rd_kafka_ListConsumerGroupOffsets_result_groups(result, &raw mut count);
            for element in self.elements(&what, group, slice(first, count))? {
                // "No commit" must never be guessed: it would restart the partition.
                match element.err.into() {
                    RDKafkaErrorCode::NoError => {}
                    code => return Err(self.group_error(&what, group, code)),
                }
                if element.offset >= 0 {
                    let metadata =
                        slice(element.metadata.cast::<u8>(), element.metadata_size).to_vec();
                    let partition = Partition::new(text(element.topic), element.partition);
                    commits.insert(partition, GroupOffset { offset: element.offset, metadata });
                }
            }
        }
        Ok(commits)
    }

    fn alter_offsets(
        &self,
        group: &str,
        offsets: &[(Partition, GroupOffset)],
    ) -> Result<BTreeMap<Partition, Error>, Error> {
        let what = format!("committing for group {group}");
        // SAFETY: the list frees the metadata, which comes from librdkafka's allocator. The request
        // copies its arguments, and the results live as long as the event.
        unsafe {
            let list = partition_list(
                offsets.iter().map(|(partition, commit)| (partition, commit)),
                |element, commit| {
                    let size = commit.metadata.len();
                    element.metadata = sys::rd_kafka_mem_calloc(std::ptr::null_mut(), size + 1, 1);
                    element
                        .metadata
                        .cast::<u8>()
                        .copy_from_nonoverlapping(commit.metadata.as_ptr(), size);
                    (element.offset, element.metadata_size) = (commit.offset, size);
                },
            );
            let request =
                sys::rd_kafka_AlterConsumerGroupOffsets_new(c_string(group).as_ptr(), list.0);
            let mut request = Owned::new(request, sys::rd_kafka_AlterConsumerGroupOffsets_destroy);
            let event = self.request_of_coordinator(&what, |client, options, queue| {
                sys::rd_kafka_AlterConsumerGroupOffsets(
                    client,
                    &raw mut request.0,
                    1,
                    options,
                    queue,
                );
            })?;
            let mut count = 0;
            let result = sys::rd_kafka_event_AlterConsumerGroupOffsets_result(event.0);
            let first =
                sys::rd_kafka_AlterConsumerGroupOffsets_result_groups(result, &raw mut count);
            let failure = |element: &sys::rd_kafka_topic_partition_t| {
                let code =
                    Some(element.err.into()).filter(|code| *code != RDKafkaErrorCode::NoError)?;
                Some((
                    Partition::new(text(element.topic), element.partition),
                    self.group_error(&what, group, code),
                ))
            };
            Ok(self
                .elements(&what, group, slice(first, count))?
                .iter()
                .filter_map(failure)
                .collect())
        }
    }

    fn describe_group(&self, group: &str) -> Result<Vec<String>, Error> {
        let (what, name) = (format!("describing group {group}"), c_string(group));
        let mut members = Vec::new();
        // SAFETY: the request copies the name, and the results live as long as the event.
        unsafe {
            let event = self.request_of_coordinator(&what, |client, options, queue| {
                sys::rd_kafka_DescribeConsumerGroups(
                    client,
                    [name.as_ptr()].as_mut_ptr(),
                    1,
                    options,
                    queue,
                );
            })?;
            let mut count = 0;
            let result = sys::rd_kafka_event_DescribeConsumerGroups_result(event.0);
            let first = sys::rd_kafka_DescribeConsumerGroups_result_groups(result, &raw mut count);
            for &description in slice(first, count) {
                match code_of(sys::rd_kafka_ConsumerGroupDescription_error(description)) {
                    RDKafkaErrorCode::NoError | RDKafkaErrorCode::GroupIdNotFound => {}
                    code => return Err(self.error(&what, code, "")),
                }
                for n in 0..sys::rd_kafka_ConsumerGroupDescription_member_count(description) {
                    let member = sys::rd_kafka_ConsumerGroupDescription_member(description, n);
                    let client = text(sys::rd_kafka_MemberDescription_client_id(member));
                    let host = text(sys::rd_kafka_MemberDescription_host(member));
                    members.push(format!("{client} at {}", host.trim_start_matches('/')));
                }
            }
        }
        Ok(members)
    }

    /// The partitions of a result for one group.
    ///
    /// # Safety
    /// The results must live for `'a`.
    unsafe fn elements<'a>(
        &self,
        what: &str,
        group: &str,
        results: &'a [*const sys::rd_kafka_group_result_t],
    ) -> Result<&'a [sys::rd_kafka_topic_partition_t], Error> {
        let &[result] = results else {
            return Err(self.error(what, RDKafkaErrorCode::BadMessage, ""));
        };
        // SAFETY: promised by the caller.
        unsafe {
            match (
                code_of(sys::rd_kafka_group_result_error(result)),
                sys::rd_kafka_group_result_partitions(result).as_ref(),
            ) {
                (RDKafkaErrorCode::NoError, Some(list)) => Ok(slice(list.elems, list.cnt as usize)),
                (code, _) => Err(self.group_error(what, group, code)),
            }
        }
    }

    fn group_error(&self, what: &str, group: &str, code: RDKafkaErrorCode) -> Error {
        use RDKafkaErrorCode::{IllegalGeneration, RebalanceInProgress, UnknownMemberId};
        match code {
            UnknownMemberId | IllegalGeneration | RebalanceInProgress => {
                Error::GroupInUse { group: group.to_owned() }
            }
            _ => self.error(what, code, ""),
        }
    }
}
