//! The flags that every long-running process takes.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use offramp_config::{Config, Error, Loader, Queue};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct ProcessArgs {
    /// The configuration file [default: offramp.toml] [env: OFFRAMP_CONFIG]
    #[arg(long, short, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Only this queue; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub queue: Vec<String>,

    /// Serve /healthz, /readyz and /metrics at this address, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR", value_parser = offramp_config::parse_listen)]
    pub listen: Option<SocketAddr>,

    /// How logs are written to standard error; RUST_LOG sets their level
    #[arg(long, value_name = "FORMAT", env = "OFFRAMP_LOG_FORMAT")]
    #[arg(value_enum, default_value_t, ignore_case = true)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl ProcessArgs {
    /// A loader of the chosen file, to which more flags may be added.
    pub fn loader(&self) -> Loader {
        Loader { path: self.config.clone(), ..Loader::default() }
    }

    /// The queues of `--queue`, each once, or else all.
    pub fn queues(&self, config: &Config) -> Result<Vec<Arc<Queue>>, Error> {
        let named = self.queue.iter().map(|name| config.queue(name));
        let named = named.collect::<Result<Vec<_>, _>>()?;
        let wanted =
            |queue: &&Arc<Queue>| named.is_empty() || named.iter().any(|q| q.name == queue.name);
        Ok(config.queues.values().filter(wanted).cloned().collect())
    }
}
