//! Internal to Offramp: a queue's state in Redis.
