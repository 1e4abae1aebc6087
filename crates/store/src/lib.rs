//! A queue's state in Redis. Internal: nothing here is a stable API.
//!
//! Each method is one atomic step, in `lua/`, or a plain read. Scripts only compare, move and
//! store; this crate never decides what runs. Every write is safe to repeat after an error.

mod clock;
mod commits;
mod confirmed;
mod connection;
mod deciding;
mod error;
mod inbox;
mod keys;
mod overview;
mod owner;
mod pausing;
mod payloads;
mod permissions;
mod presence;
mod scales;
mod script;
mod seeking;
mod session;
mod staging;
mod stores;

use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Config, Queue};
use offramp_core::{Timestamp, Token};

pub use offramp_core::Scope;

use crate::clock::Clock;
pub use crate::commits::{PartitionOpening, RoundStart};
use crate::connection::Connection;
pub use crate::deciding::{LeaseCheck, PackedDecisions, TakeOver};
pub use crate::error::Error;
pub use crate::inbox::InboxId;
use crate::keys::Keys;
pub use crate::overview::{LiveSummary, Memory, Overview};
pub use crate::owner::OtherOwner;
use crate::owner::Ownership;
pub use crate::payloads::PayloadRange;
pub use crate::presence::Presence;
pub use crate::session::{
    Claim, ClaimId, ClaimMode, ClaimRequest, ClaimResult, Exchange, ExchangeReply, LaneBacklog,
    Session,
};
pub use crate::staging::{RoomSignal, StageReply, StageRequest};
pub use crate::stores::Stores;

/// One queue in Redis. Clones share their connections, which are made when first needed.
#[derive(Clone, Debug)]
pub struct Store(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    connection: Connection,
    /// A blocking read would stall everything else on its connection.
    blocking: Connection,
    keys: Keys,
    clock: Clock,
    queue: Arc<Queue>,
    ownership: Ownership,
    stores: Stores,
}

impl Store {
    /// For a program that needs only this store. One that needs several uses [`Stores`].
    pub fn new(config: &Config, queue: &Arc<Queue>) -> Result<Self, offramp_config::Error> {
        Stores::new(config).open(queue)
    }

    fn with_stores(stores: &Stores, queue: &Arc<Queue>) -> Result<Self, offramp_config::Error> {
        let (config, sentinels) = (&stores.0.config, &stores.0.sentinels);
        let redis = &config.redis;
        let keys = Keys::new(&redis.prefix, &queue.name);
        Ok(Self(Arc::new(Shared {
            connection: Connection::new(redis, sentinels, keys.inbox())?,
            blocking: Connection::new(redis, sentinels, keys.inbox())?,
            keys,
            clock: Clock::default(),
            queue: queue.clone(),
            ownership: Ownership::new(config, queue),
            stores: stores.clone(),
        })))
    }

    /// The [`Stores`] that opened this store.
    pub fn stores(&self) -> &Stores {
        &self.0.stores
    }

    /// "Redis at …", without secrets.
    pub fn name(&self) -> &str {
        self.0.connection.name()
    }

    /// Redis's time, as of its last reply and the time since. It may lag, and never leads.
    pub fn now(&self) -> Timestamp {
        self.0.clock.now()
    }

    /// How often a service that has work renews its lease and checks its token.
    pub fn heartbeat(&self) -> Duration {
        (self.0.queue.lease / 4).min(Duration::from_secs(1))
    }

    /// How long a service that has nothing to do may wait before it is heard from, or looks again.
    /// All such waits of a process end together, since waking up costs more than looking.
    pub fn idle_interval(&self) -> Duration {
        let elapsed = self.0.stores.0.created.elapsed();
        let period = (self.0.queue.lease / 4).min(Duration::from_secs(4));
        let left = period - Duration::from_nanos_u128(elapsed.as_nanos() % period.as_nanos());
        if left < period / 8 { left + period } else { left }
    }

    fn keys(&self) -> &Keys {
        &self.0.keys
    }

    fn lease_millis(&self) -> u64 {
        u64::try_from(self.0.queue.lease.as_millis()).unwrap_or(u64::MAX)
    }
}

/// A token that nobody else will pick.
pub fn new_token() -> Token {
    // `fastrand` seeds itself from the time and the thread, which two containers may share.
    use std::hash::{BuildHasher, RandomState};
    Token(RandomState::new().hash_one(0_u8))
}
