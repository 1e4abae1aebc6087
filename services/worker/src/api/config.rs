//! [`Config`], the public wrapper around Offramp's settings from which workers are made.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use offramp_runtime::{Health, Metrics};
use offramp_store::Stores;

use crate::Error;

/// The settings that `offramp run` reads, so that both agree on every queue.
///
/// Workers made from one `Config`, or from its clones, share their metrics and their health.
#[derive(Clone)]
pub struct Config {
    pub(crate) settings: Arc<offramp_config::Config>,
    pub(crate) health: Health,
    pub(crate) metrics: Metrics,
    pub(crate) stores: Stores,
}

impl Config {
    /// Reads the file that `OFFRAMP_CONFIG` names, or else `offramp.toml` if there is one, and
    /// lays variables such as `OFFRAMP_REDIS__URL` over it.
    pub fn load() -> Result<Self, Error> {
        Self::new(offramp_config::Config::load(None))
    }

    /// Like [`Config::load`], from this file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(offramp_config::Config::load(Some(path.as_ref())))
    }

    /// Reads TOML text alone; no `OFFRAMP_*` variable overrides it.
    ///
    /// ```
    /// # use offramp_worker::Config;
    /// let error = Config::parse("[redis]\nurll = 'redis://cache'").unwrap_err();
    /// assert!(error.is_config() && error.to_string().contains("redis.urll"));
    /// ```
    pub fn parse(toml: &str) -> Result<Self, Error> {
        Self::new(offramp_config::Config::parse(toml))
    }

    fn new(read: Result<offramp_config::Config, offramp_config::Error>) -> Result<Self, Error> {
        let settings = Arc::new(read.map_err(Error::new)?);
        let stores = Stores::new(&settings);
        Ok(Self { settings, stores, health: Health::default(), metrics: Metrics::default() })
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("queues", &self.settings.queues.keys())
            .finish_non_exhaustive()
    }
}
