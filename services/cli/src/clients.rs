//! The clients that all the services of one `offramp` process share.

use std::sync::OnceLock;

use offramp_admin::Admin;
use offramp_config::{Config, Kafka};
use offramp_kafka::{Cluster, Error};
use offramp_store::Stores;

pub struct Clients {
    pub stores: Stores,
    kafka: Kafka,
    cluster: OnceLock<Cluster>,
}

impl Clients {
    pub fn new(config: &Config) -> Self {
        Self { stores: Stores::new(config), kafka: config.kafka.clone(), cluster: OnceLock::new() }
    }

    /// The clients of a command that has already opened a queue.
    pub fn of_admin(config: &Config, admin: &Admin) -> Self {
        let (stores, cluster) = (admin.store.stores().clone(), admin.cluster.clone());
        Self { stores, kafka: config.kafka.clone(), cluster: cluster.into() }
    }

    /// Kafka's client is made on first use, because a process that runs only workers need not have
    /// Kafka's secrets.
    pub fn cluster(&self) -> Result<Cluster, Error> {
        match self.cluster.get() {
            Some(cluster) => Ok(cluster.clone()),
            None => Cluster::new(&self.kafka).map(|new| self.cluster.get_or_init(|| new).clone()),
        }
    }
}
