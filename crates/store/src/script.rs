//! Calling the scripts of `lua/`.

use std::sync::LazyLock;

use redis::{Cmd, FromRedisValue, Pipeline, ToRedisArgs, Value};

use crate::connection::convert;
use crate::owner::Recorded;
use crate::{Error, Store};

pub(crate) struct Script {
    source: &'static str,
    hash: String,
}

macro_rules! scripts {
    ($($name:ident: $($file:literal)+,)*) => {$(
        pub(crate) static $name: LazyLock<Script> = LazyLock::new(|| {
            let source = concat!(include_str!("../lua/prelude.lua"), $(include_str!(concat!("../lua/", $file))),+);
            Script { source, hash: redis::Script::new(source).get_hash().to_owned() }
        });
    )*};
}

scripts! {
    HEARTBEAT: "integrity.lua" "heartbeat.lua",
    OPEN: "integrity.lua" "open.lua",
    CONFIRM: "confirm.lua",
    STAGE: "stage.lua",
    TAKE_OVER: "integrity.lua" "take_over.lua",
    DECIDE: "integrity.lua" "decide.lua",
    EXPIRE_LEASES: "integrity.lua" "expire_leases.lua",
    EXCHANGE: "lanes.lua" "exchange.lua",
    PAUSE: "integrity.lua" "pause.lua",
    PUSH_EXPIRING: "push_expiring.lua",
    POST_EVENTS: "post_events.lua",
    READ_SUMMARY: "read_summary.lua",
    BEGIN_ROUND: "begin_round.lua",
    RECORD_CHECK: "integrity.lua" "record_check.lua",
    CLOSE: "integrity.lua" "close.lua",
    SET_OWNER: "integrity.lua" "set_owner.lua",
    SCALE: "scale.lua",
}

/// The keys and arguments of one call, beyond the common keys.
pub(crate) struct Call {
    script: &'static Script,
    keys: Vec<String>,
    args: Vec<Vec<u8>>,
}

impl Script {
    pub fn call(&'static self) -> Call {
        Call { script: self, keys: Vec::new(), args: Vec::new() }
    }
}

impl Call {
    pub fn key(&mut self, key: String) -> &mut Self {
        self.keys.push(key);
        self
    }

    pub fn arg(&mut self, arg: impl ToRedisArgs) -> &mut Self {
        arg.write_redis_args(&mut self.args);
        self
    }

    /// An argument that need not be copied.
    pub fn bytes(&mut self, arg: Vec<u8>) -> &mut Self {
        self.args.push(arg);
        self
    }

    fn command(&self, common: &[String], name: &str, script: &str, stamp: &str) -> Cmd {
        let size: usize = self.args.iter().map(Vec::len).sum();
        let mut command = Cmd::with_capacity(24 + self.keys.len() + self.args.len(), size + 1024);
        command
            .arg(name)
            .arg(script)
            .arg(common.len() + self.keys.len())
            .arg(common)
            .arg(&self.keys)
            .arg(stamp);
        for arg in &self.args {
            command.arg(arg.as_slice());
        }
        command
    }
}

impl Store {
    /// Runs a script, and gives the tuple that follows the time in its reply. It is refused if the
    /// queue belongs to another deployment.
    pub(crate) async fn run<T: FromRedisValue>(&self, call: &Call) -> Result<T, Error> {
        self.run_after(redis::pipe(), call).await
    }

    /// The same, in one round trip with the commands before it.
    pub(crate) async fn run_after<T: FromRedisValue>(
        &self,
        mut before: Pipeline,
        call: &Call,
    ) -> Result<T, Error> {
        let mut stamp = self.0.ownership.accepted_stamp();
        loop {
            match self.run_under(std::mem::take(&mut before), call, &stamp).await? {
                Ok(reply) => return Ok(reply),
                Err(recorded) => stamp = self.0.ownership.accept(recorded)?,
            }
        }
    }

    /// Runs a script if the owner has this stamp, and otherwise gives the owner that there is.
    pub(crate) async fn run_under<T: FromRedisValue>(
        &self,
        mut before: Pipeline,
        call: &Call,
        stamp: &str,
    ) -> Result<Result<T, Recorded>, Error> {
        let (connection, common) = (&self.0.connection, &self.keys().common);
        before.add_command(call.command(common, "EVALSHA", &call.script.hash, stamp));
        let reply = match connection.query_all(&before).await {
            Ok(Value::Array(mut replies)) => replies.pop(),
            // Unlike SCRIPT LOAD, EVAL needs no other node of a cluster.
            Err(Error::Redis(error)) if error.code() == Some("NOSCRIPT") => {
                let command = call.command(common, "EVAL", call.script.source, stamp);
                Some(connection.query(&command).await?)
            }
            other => Some(other?),
        };
        let Some(Value::Array(mut reply)) = reply else { return Err(Error::damaged("reply")) };
        match (!reply.is_empty()).then(|| reply.remove(0)) {
            Some(Value::Int(micros)) => {
                self.0.clock.set(micros as u64);
                convert(Value::Array(reply)).map(Ok)
            }
            _ => Recorded::read(convert(Value::Array(reply))?).map(Err),
        }
    }
}
