//! What can go wrong with Redis.

const LOGIN: &str = "correct the user and password in redis.url";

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

    /// The user is logged in, and may not run this command or touch this key.
    pub fn is_forbidden(&self) -> bool {
        // Within a script, Redis 7.0 says so only in words.
        matches!(self, Self::Redis(error) if error.code() == Some("NOPERM")
            || error.detail().is_some_and(|text| text.contains("ACL") || text.contains("user executing")))
    }

    /// What an operator can do about it.
    pub fn remedy(&self) -> &'static str {
        let Self::Redis(error) = self else { return "run the same version of Offramp everywhere" };
        match error.code() {
            _ if self.is_forbidden() => {
                "grant Redis's user the commands and keys that Offramp needs"
            }
            _ if error.kind() == redis::ErrorKind::AuthenticationFailed => LOGIN,
            Some("NOAUTH" | "WRONGPASS") => LOGIN,
            _ => "check redis.url, and that Redis is running",
        }
    }

    pub(crate) fn damaged(what: &'static str) -> Self {
        offramp_protocol::Error::Damaged { what }.into()
    }
}

impl Error {
    /// Redis answers, but not to this user or password.
    pub fn is_denied(&self) -> bool {
        matches!(self, Self::Redis(error) if error.kind() == redis::ErrorKind::AuthenticationFailed
            || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM")))
    }
}
