//! A connection to the node that holds a queue: made when it is needed, and made again after
//! anything doubtful.
//!
//! A queue's keys share a slot, so even in a cluster one plain connection serves them all, and
//! `INFO` describes the right node. Topologies differ only in how that node is found.

mod address;
mod cluster;
mod dialer;
mod sentinel;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use offramp_config::Redis;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{Arg, Cmd, FromRedisValue, Pipeline, RedisResult, Value};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::address::{Address, Topology};
use self::cluster::Cluster;
use self::dialer::{Dialer, Node};
use self::sentinel::Sentinels;
pub(crate) use self::sentinel::SharedSentinels;
use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(4);
/// A large record gets longer, or on a slow network it would never get through.
const SLOWEST_BYTES_PER_MILLI: u64 = 2 << 10;

pub(crate) struct Connection {
    name: String,
    dialer: Dialer,
    route: Route,
    open: Mutex<Option<Arc<OpenConnection>>>,
}

enum Route {
    Direct(Node),
    Sentinel(Arc<Sentinels>),
    Cluster(Cluster),
}

struct OpenConnection {
    socket: MultiplexedConnection,
    /// Cancelled when the sentinels name another primary. The old one may go on taking writes.
    deposed: CancellationToken,
    _watcher: Option<AbortOnDropHandle<()>>,
}

impl Connection {
    /// `key` is any key of the queue.
    pub fn new(
        redis: &Redis,
        sentinels: &SharedSentinels,
        key: String,
    ) -> Result<Self, offramp_config::Error> {
        let address = Address::parse(&redis.url.expose()?).map_err(|why| redis.url.error(why))?;
        let dialer = Dialer::new(redis, &address)?;
        let nodes = Vec::from_iter(address.nodes.iter().map(Node::to_string)).join(",");
        let (name, route) = match &address.topology {
            Topology::Single => ("Redis".to_owned(), Route::Direct(address.nodes[0].clone())),
            Topology::Sentinel { service } => {
                let own = Sentinels::new(redis, &dialer, &address.nodes, service)?;
                let route = Route::Sentinel(sentinels.get_or_insert(own));
                (format!("Redis {service} of the sentinels"), route)
            }
            Topology::Cluster => {
                ("Redis Cluster".to_owned(), Route::Cluster(Cluster::new(address.nodes, key)))
            }
        };
        Ok(Self { name: format!("{name} at {nodes}"), dialer, route, open: Mutex::new(None) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        self.query_waiting(command, Duration::ZERO).await
    }

    /// The same, for a command that blocks for up to `limit`.
    pub async fn query_waiting<T: FromRedisValue>(
        &self,
        command: &Cmd,
        limit: Duration,
    ) -> Result<T, Error> {
        self.send(limit, |mut socket| async move { socket.req_packed_command(command).await }).await
    }

    /// Sends the commands at once, and gives each one's reply. The first error fails them all.
    pub async fn query_all<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, Error> {
        let size = |arg: Arg<&[u8]>| if let Arg::Simple(bytes) = arg { bytes.len() } else { 0 };
        let bytes: usize = commands.cmd_iter().flat_map(Cmd::args_iter).map(size).sum();
        self.query_bulk(commands, bytes as u64).await
    }

    /// The same, for commands that move about so many bytes.
    pub async fn query_bulk<T: FromRedisValue>(
        &self,
        commands: &Pipeline,
        bytes: u64,
    ) -> Result<T, Error> {
        let transfer = Duration::from_millis(bytes / SLOWEST_BYTES_PER_MILLI);
        self.send(transfer, |mut socket| async move {
            socket.req_packed_commands(commands, 0, commands.len()).await.map(Value::Array)
        })
        .await
    }

    async fn send<T: FromRedisValue, ExchangeReply: Future<Output = RedisResult<Value>>>(
        &self,
        extra_time: Duration,
        request: impl Fn(MultiplexedConnection) -> ExchangeReply,
    ) -> Result<T, Error> {
        let mut may_follow = !matches!(self.route, Route::Direct(_));
        loop {
            let link = self.link().await?;
            let mut socket = link.socket.clone();
            socket.set_response_timeout(TIMEOUT + extra_time);
            let error = match link.deposed.run_until_cancelled(request(socket)).await {
                Some(reply) => match reply.and_then(Value::extract_error) {
                    Ok(value) => return convert(value),
                    Err(error) => error,
                },
                None => return Err(Error::NoPrimary("the sentinels are replacing it".to_owned())),
            };
            // A slot that migrates is waited for: scripts could not run on either node meanwhile.
            if matches!(error.code(), Some("NOSCRIPT" | "OOM" | "ASK" | "TRYAGAIN")) {
                return Err(error.into());
            }
            // After a time-out or `READONLY` the other end may be dead or demoted, with its socket open.
            self.open().take_if(|open| Arc::ptr_eq(open, &link));
            let has_moved = matches!(error.code(), Some("MOVED" | "READONLY"));
            if !(has_moved && std::mem::take(&mut may_follow)) {
                return Err(error.into());
            }
        }
    }

    async fn link(&self) -> Result<Arc<OpenConnection>, Error> {
        let is_current = |link: &Arc<OpenConnection>| !link.deposed.is_cancelled();
        if let Some(link) = self.open().clone().filter(is_current) {
            return Ok(link);
        }
        // No lock is held meanwhile, so that callers do not wait out each other's time-outs.
        let made = Box::pin(self.connect()).await?;
        let mut open = self.open();
        open.take_if(|link| !is_current(link));
        Ok(open.get_or_insert_with(|| Arc::new(made)).clone())
    }

    async fn connect(&self) -> Result<OpenConnection, Error> {
        let deposed = CancellationToken::new();
        let (socket, watcher) = match &self.route {
            Route::Direct(node) => (self.dialer.dial(node).await?, None),
            Route::Cluster(cluster) => (cluster.connect(&self.dialer).await?, None),
            Route::Sentinel(sentinels) => {
                let (socket, primary) = sentinels.connect(&self.dialer).await?;
                let watching = sentinels.clone().watch(primary, deposed.clone());
                (socket, Some(AbortOnDropHandle::new(tokio::spawn(watching))))
            }
        };
        Ok(OpenConnection { socket, deposed, _watcher: watcher })
    }

    fn open(&self) -> MutexGuard<'_, Option<Arc<OpenConnection>>> {
        lock(&self.open)
    }
}

/// What is locked here stays whole even if a holder panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
