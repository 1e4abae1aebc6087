//! What can go wrong with Redis.

/// All of these may pass, so services wait and try again.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Redis(#[from] redis::RedisError),
    #[error(transparent)]
    Format(#[from] offramp_protocol::Error),
}

impl Error {
    /// Redis has reached `maxmemory`.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Redis(error) if error.code() == Some("OOM"))
    }

    pub(crate) fn damaged(what: &'static str) -> Self {
        offramp_protocol::Error::Damaged { what }.into()
    }
}
