//! How a command finds its queues: in the file, or from `--topic`.

use std::path::PathBuf;

use offramp_admin::Admin;
use offramp_config::{Config, Error, FlagHandler, FlagQueue, Loader};
use offramp_kafka::Cluster;

/// The servers, where they are not those of the file.
#[derive(clap::Args)]
pub struct Servers {
    /// Kafka's brokers, comma-separated [default: localhost:9092]
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub brokers: Option<String>,
    /// [default: redis://localhost:6379]
    #[arg(long, global = true, value_name = "URL")]
    pub redis: Option<String>,
}

/// For the commands that look at queues, or act on one.
#[derive(clap::Args)]
pub struct Target {
    /// The configuration file [default: offramp.toml] [env: OFFRAMP_CONFIG]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    servers: Servers,
}

impl Target {
    /// With `topic`, the queue that `offramp run --topic` makes takes the place of the file's.
    pub fn load(&self, topic: Option<&str>, group: Option<&str>) -> Result<Config, Error> {
        let queue = topic.map(|topic| FlagQueue {
            topic: topic.to_owned(),
            handler: FlagHandler::Elsewhere,
            group: group.map(str::to_owned),
            start: None,
            concurrency: None,
        });
        Loader { queue, ..self.loader() }.load()
    }

    /// The queue of this name. Where no queue is configured, it is the one that
    /// `offramp run --topic NAME` makes.
    pub fn queue(&self, name: &str) -> anyhow::Result<Admin> {
        let mut config = Loader { allow_no_queues: true, ..self.loader() }.load()?;
        if config.queues.is_empty() {
            config = self.load(Some(name), None)?;
            let queue = config.queues.values().next().expect("the flags make one queue");
            return Ok(Admin::new(&config, queue, &Cluster::new(&config.kafka)?)?);
        }
        Ok(Admin::new(&config, config.queue(name)?, &Cluster::new(&config.kafka)?)?)
    }

    fn loader(&self) -> Loader {
        let Servers { brokers, redis } = &self.servers;
        Loader {
            path: self.config.clone(),
            brokers: brokers.clone(),
            redis: redis.clone(),
            ..Loader::default()
        }
    }
}
