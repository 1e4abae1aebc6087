//! Why a seek can fail: Redis or Kafka cannot be used, or the seek itself is refused.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use Redis: {0}; {remedy}", remedy = .0.remedy())]
    Redis(offramp_store::Error),
    #[error(transparent)]
    Kafka(#[from] offramp_kafka::Error),
    /// The seek is not possible in the queue's present state. The text says why, and what to do
    /// instead.
    #[error("{0}")]
    Refused(String),
}

// `#[from]` would make the store's error the source of this one, and it would be printed twice.
impl From<offramp_store::Error> for Error {
    fn from(error: offramp_store::Error) -> Self {
        Self::Redis(error)
    }
}

pub(crate) fn refuse<T>(why: String) -> Result<T, Error> {
    Err(Error::Refused(why))
}
