use std::ops::Deref;

use redis::{FromRedisValue, InfoDict, RedisResult};

use super::{Server, script};
use crate::{Certificates, free_port, scratch_dir, wait};

/// A private `redis-server`. It keeps nothing over a restart but its last [`snapshot`](Self::snapshot).
pub struct Redis {
    server: Server,
    tls_port: Option<u16>,
}

impl Redis {
    /// Starts one with extra arguments, such as `["--maxmemory", "4mb"]`.
    pub fn new(arguments: &[&str]) -> Self {
        Self::with_file("", arguments)
    }

    /// Starts one with this text as its configuration file.
    pub fn with_file(file: &str, arguments: &[&str]) -> Self {
        let (port, dir) = (free_port(), scratch_dir("redis"));
        if !file.is_empty() {
            std::fs::write(dir.join("redis.conf"), file).unwrap();
        }
        let mut command = script("redis");
        command.arg(dir).arg(port.to_string()).args(arguments);
        let server = Server::new("redis", port, command);
        server.start();
        Self { server, tls_port: None }
    }

    /// Given certificates, it speaks TLS to its peers, and announces a port that asks for a client
    /// certificate. The harness keeps to the plain one.
    pub(super) fn in_fleet(file: &str, arguments: &[&str], tls: Option<&Certificates>) -> Self {
        let Some(Certificates { ca, server, .. }) = tls else {
            return Self::with_file(file, arguments);
        };
        let port = free_port();
        let file = format!(
            "tls-port {port}\ntls-replication yes\ntls-cluster yes\ntls-ca-cert-file {ca:?}\n\
             tls-cert-file {:?}\ntls-key-file {:?}\n{file}",
            server.certificate, server.key
        );
        Self { tls_port: Some(port), ..Self::with_file(&file, arguments) }
    }

    /// The port that its peers and Offramp use.
    pub fn announced_port(&self) -> u16 {
        self.tls_port.unwrap_or(self.port())
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// `kill -9`, then a start from the last snapshot, or empty if there is none.
    pub fn restart(&self) {
        self.kill();
        self.start();
    }

    pub fn snapshot(&self) {
        self.query::<()>(&["SAVE"]);
    }

    pub fn flush(&self) {
        self.query::<()>(&["FLUSHALL"]);
    }

    pub fn keys(&self, pattern: &str) -> Vec<String> {
        self.query(&["KEYS", pattern])
    }

    pub fn used_memory_bytes(&self) -> u64 {
        self.info("used_memory")
    }

    /// One field of `INFO`.
    pub fn info<T: FromRedisValue>(&self, field: &str) -> T {
        self.query::<InfoDict>(&["INFO"]).get(field).unwrap_or_else(|| panic!("no {field} in INFO"))
    }

    /// Runs one command on a connection of its own, once a snapshot has finished loading.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        let reply = wait::some("Redis to load its snapshot", || match self.try_query(words) {
            Err(error) if error.code() == Some("LOADING") => None,
            reply => Some(reply),
        });
        reply.unwrap_or_else(|error| panic!("Redis failed {words:?}: {error}"))
    }

    pub(crate) fn try_query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let client = redis::Client::open(self.url())?;
        let mut connection = client.get_connection_with_timeout(wait::patience())?;
        connection.set_read_timeout(Some(wait::patience()))?;
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection)
    }
}

impl Deref for Redis {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
