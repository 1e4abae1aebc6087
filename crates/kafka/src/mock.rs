//! librdkafka's embedded broker, for the demo. It keeps 5 MiB of each partition.

use rdkafka::error::KafkaError;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;

use crate::Error;

/// A broker on loopback that lives as long as this.
pub struct MockBroker(MockCluster<'static, DefaultProducerContext>);

impl MockBroker {
    /// Starts it with these topics and their numbers of partitions; it cannot create any later.
    pub fn start(topics: &[(&str, i32)]) -> Result<Self, Error> {
        let failed = |error: KafkaError| Error::Other {
            what: "starting its embedded broker".to_owned(),
            reason: error.to_string(),
        };
        let cluster = MockCluster::new(1).map_err(failed)?;
        for (name, partitions) in topics {
            cluster.create_topic(name, *partitions, 1).map_err(failed)?;
        }
        Ok(Self(cluster))
    }

    pub fn address(&self) -> String {
        self.0.bootstrap_servers()
    }
}
