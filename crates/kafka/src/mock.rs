//! Runs librdkafka's embedded mock broker, so that the demo needs no Kafka. It keeps only 5 MiB of
//! each partition.
//!
//! This calls the C interface because rdkafka's safe wrapper can neither name a controller nor
//! shorten a group's first rebalance.
#![allow(unsafe_code)]

use rdkafka::ClientConfig;
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseProducer, Producer};

use crate::Error;
use crate::admin::{NativeBox, c_string, text};
use crate::client::creation_error;
use rdkafka::config::RDKafkaLogLevel;

/// A broker on loopback that runs until this value is dropped.
pub struct MockBroker {
    // Fields are dropped in order, and the cluster must go before the client that it runs in.
    cluster: NativeBox<sys::rd_kafka_mock_cluster_t>,
    _client: BaseProducer,
}

impl MockBroker {
    /// Starts the broker with these topics and partition counts. No topic can be created later.
    pub fn start(topics: &[(&str, i32)]) -> Result<Self, Error> {
        let failed = |reason| Error::Other { what: "starting its embedded broker".into(), reason };
        // Logging is off because this client would warn that it has no broker to connect to.
        let client: BaseProducer = (ClientConfig::new().set("log_level", "0"))
            .set_log_level(RDKafkaLogLevel::Emerg)
            .create()
            .map_err(creation_error)?;
        // SAFETY: the cluster is freed once, before the client, and copies each name.
        unsafe {
            let cluster = sys::rd_kafka_mock_cluster_new(client.client().native_ptr(), 1);
            let cluster = NativeBox::new(cluster, sys::rd_kafka_mock_cluster_destroy);
            if cluster.0.is_null() {
                return Err(failed("cannot listen on loopback".to_owned()));
            }
            // The cluster starts with no controller, and requests to describe topics would wait for
            // one.
            sys::rd_kafka_mock_set_controller_id(cluster.0, 1);
            sys::rd_kafka_mock_group_initial_rebalance_delay_ms(cluster.0, 0);
            for &(name, partitions) in topics {
                let name = c_string(name);
                match sys::rd_kafka_mock_topic_create(cluster.0, name.as_ptr(), partitions, 1)
                    .into()
                {
                    RDKafkaErrorCode::NoError => {}
                    code => return Err(failed(code.to_string())),
                }
            }
            Ok(Self { cluster, _client: client })
        }
    }

    pub fn address(&self) -> String {
        // SAFETY: the text lives as long as the cluster.
        unsafe { text(sys::rd_kafka_mock_cluster_bootstraps(self.cluster.0)) }
    }
}
