//! Writes `offramp.toml`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde_json::{Value, json};

/// The name of a scenario's own queue.
pub const QUEUE: &str = "jobs";

/// A configuration file that is written again at each change, for the processes that start later.
pub struct Config {
    path: PathBuf,
    tree: Mutex<Value>,
}

impl Config {
    /// `offramp.toml` in `dir`, with the servers and no queue.
    pub fn new(dir: &Path, brokers: &str, redis_url: &str) -> Self {
        let config = Self { path: dir.join("offramp.toml"), tree: Mutex::new(json!({})) };
        config.set("kafka.brokers", brokers);
        config.set("redis.url", redis_url);
        config
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Sets a dotted key, such as `redis.prefix`. `Value::Null` removes it.
    pub fn set(&self, key: &str, value: impl Into<Value>) {
        let mut tree = self.tree.lock().unwrap();
        let mut names = key.split('.');
        let last = names.next_back().unwrap();
        let table = names.fold(&mut *tree, |table, name| &mut table[name]);
        table[last] = value.into();
        table.as_object_mut().unwrap().retain(|_, value| !value.is_null());

        // Renamed into place, so that a process that is just starting never reads half a file.
        let partial = self.path.with_extension("partial");
        fs::write(&partial, toml::to_string(&*tree).unwrap()).unwrap();
        fs::rename(partial, &self.path).unwrap();
    }
}
