//! Three private brokers, each of which is a controller too.

use std::sync::Arc;
use std::thread;

use super::REQUEST;
use crate::servers::script;
use crate::{Kafka, Server, free_port, scratch_dir, wait};

/// Every topic has three replicas, of which two must confirm a write.
pub struct ReplicatedKafka {
    pub kafka: Arc<Kafka>,
    /// By node id.
    pub brokers: [Server; 3],
}

impl ReplicatedKafka {
    #[expect(clippy::new_without_default, reason = "it starts servers")]
    pub fn new() -> Self {
        let controllers = [(); 3].map(|()| free_port());
        let voters = [0, 1, 2].map(|id| format!("{id}@127.0.0.1:{}", controllers[id])).join(",");
        let brokers = [0, 1, 2].map(|id| {
            let (port, mut command) = (free_port(), script("kafka"));
            command.env("KAFKA_CLUSTER_ID", "OfframpThreeBrokers00A");
            command.arg("serve").arg(scratch_dir("kafka"));
            command.args([port, controllers[id]].map(|port| port.to_string()));
            command.args([format!("node.id={id}"), format!("controller.quorum.voters={voters}")]);
            command.args(["default.replication.factor=3", "offsets.topic.replication.factor=3"]);
            command
                .args(["min.insync.replicas=2", "initial.broker.registration.timeout.ms=300000"]);
            Server::new("kafka", port, command)
        });
        // None listens before a majority is up.
        thread::scope(|scope| {
            brokers.iter().for_each(|broker| drop(scope.spawn(|| broker.start())))
        });
        let addresses = brokers.each_ref().map(Server::address).join(",");
        Self { kafka: Kafka::connect(addresses, None).into(), brokers }
    }

    /// The node id of the coordinator of every group, as the offsets' topic has one partition.
    pub fn coordinator(&self) -> usize {
        self.leaders("__consumer_offsets")[0]
    }

    /// The node id of the leader of a topic's first partition.
    pub fn leader(&self, topic: &str) -> usize {
        wait::some(&format!("a leader of {topic}"), || {
            let metadata = self.kafka.admin.inner().fetch_metadata(Some(topic), REQUEST).ok()?;
            usize::try_from(metadata.topics()[0].partitions().first()?.leader()).ok()
        })
    }

    /// The node id of each partition's leader, once all replicas have caught up.
    pub fn leaders(&self, topic: &str) -> Vec<usize> {
        wait::some(&format!("{topic} to be replicated"), || {
            let metadata = self.kafka.admin.inner().fetch_metadata(Some(topic), REQUEST).ok()?;
            let partitions = metadata.topics()[0].partitions().iter();
            let leaders =
                partitions.map(|p| usize::try_from(p.leader()).ok().filter(|_| p.isr().len() == 3));
            leaders.collect::<Option<Vec<_>>>().filter(|leaders| !leaders.is_empty())
        })
    }
}
