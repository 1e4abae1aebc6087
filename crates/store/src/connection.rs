//! A connection that is made when it is needed, and made again after anything doubtful.

use std::fmt;
use std::time::Duration;

use offramp_config::Redis;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, FromRedisValue, IntoConnectionInfo, Pipeline, RedisError,
    RedisResult, TlsCertificates, Value,
};
use tokio::sync::Mutex;

use crate::Error;

/// Longer than any blocking read.
const TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct Connection {
    client: Client,
    name: String,
    open: Mutex<Option<MultiplexedConnection>>,
}

impl Connection {
    pub fn new(redis: &Redis) -> Result<Self, offramp_config::Error> {
        let refuse = |error: RedisError| redis.url.error(format_args!("{}", error.category()));
        let info = redis.url.expose()?.into_connection_info().map_err(refuse)?;
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let name = format!("Redis at {}", info.addr());
        let client = match &redis.ca_file {
            None => Client::open(info),
            Some(path) => {
                let unreadable =
                    |error| redis.url.error(format_args!("{}: {error}", path.display()));
                let root_cert = Some(std::fs::read(path).map_err(unreadable)?);
                Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert })
            }
        };
        Ok(Self { client: client.map_err(refuse)?, name, open: Mutex::new(None) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        let reply = self.get().await?.req_packed_command(command).await;
        convert(self.judge(reply.and_then(Value::extract_error)).await?)
    }

    /// Sends the commands at once, and gives each one's reply. The first error fails them all.
    pub async fn query_all<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, Error> {
        let replies = self.get().await?.req_packed_commands(commands, 0, commands.len()).await;
        convert(self.judge(replies.map(Value::Array).and_then(Value::extract_error)).await?)
    }

    async fn get(&self) -> RedisResult<MultiplexedConnection> {
        if let Some(connection) = &*self.open.lock().await {
            return Ok(connection.clone());
        }
        // The lock is not held meanwhile, so that callers do not wait out each other's time-outs.
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        let made = self.client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(self.open.lock().await.get_or_insert(made).clone())
    }

    /// After a time-out or `READONLY` the other end may be dead or demoted, with its socket open.
    async fn judge(&self, reply: RedisResult<Value>) -> RedisResult<Value> {
        if reply.as_ref().is_err_and(|error| !matches!(error.code(), Some("NOSCRIPT" | "OOM"))) {
            *self.open.lock().await = None;
        }
        reply
    }
}

pub(crate) fn convert<T: FromRedisValue>(value: Value) -> Result<T, Error> {
    // The parser's own message would quote the value, which may be a payload.
    T::from_redis_value(value).map_err(|_| Error::damaged("reply"))
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
