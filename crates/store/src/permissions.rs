//! What Offramp's Redis user must be allowed.

use crate::{Error, Store};

/// Each command that is sent or called from a script, in a form that Redis can judge. `@` is a key.
const COMMANDS: &[&str] = &[
    "blpop @ 1",
    "del @",
    "eval x 1 @",
    "evalsha x 1 @",
    "exists @",
    "expire @ 1",
    "get @",
    "getrange @ 0 0",
    "hdel @ x",
    "hexists @ x",
    "hget @ x",
    "hgetall @",
    "hincrby @ x 1",
    "hkeys @",
    "hlen @",
    "hmget @ x",
    "hscan @ 0",
    "hset @ x x",
    "info",
    "llen @",
    "lpop @",
    "persist @",
    "rpush @ x",
    "sadd @ x",
    "set @ x",
    "srandmember @",
    "srem @ x",
    "time",
    "unlink @",
    "xadd @ * x x",
    "xdel @ 1",
    "xlen @",
    "xread streams @ 0",
    "xrevrange @ + -",
    "xtrim @ maxlen 0",
    "zadd @ 1 x",
    "zcount @ 0 1",
    "zrange @ 0 1",
    "zrangebyscore @ 0 1",
    "zrem @ x",
    "zscore @ x",
];

impl Store {
    /// The ACL rules, such as `+hset`, that this user lacks. It writes nothing.
    pub async fn missing_permissions(&self) -> Result<Vec<String>, Error> {
        let mut command = redis::cmd("EVAL");
        command.arg(include_str!("../lua/permissions.lua")).arg(1).arg(self.keys().inbox());
        self.0.connection.query(command.arg(COMMANDS)).await
    }
}
