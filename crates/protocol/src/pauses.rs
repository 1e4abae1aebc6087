//! The stored form of a queue's pauses, in the Redis hash `pauses`. It has the field `boundary`
//! during a drain, and a field `topic/partition` for each paused part, with `*` for every topic or
//! every partition.

use offramp_core::{DrainBoundary, Pauses, Scope};

use crate::{Error, Stored};

/// The field that holds a [`DrainBoundary`].
pub const BOUNDARY_FIELD: &str = "boundary";

/// The field that pauses a part of the queue. Its value has no meaning.
pub fn scope_field(scope: &Scope) -> String {
    let partition = scope.partition.map_or("*".to_owned(), |number| number.to_string());
    format!("{}/{partition}", scope.topic.as_deref().unwrap_or("*"))
}

pub fn decode_pauses(fields: &[(String, Vec<u8>)]) -> Result<Pauses, Error> {
    let mut pauses = Pauses::default();
    for (field, value) in fields {
        if field == BOUNDARY_FIELD {
            pauses.boundary = Some(DrainBoundary::decode(value)?);
        } else if let Some((topic, partition)) = field.rsplit_once('/') {
            let topic = (topic != "*").then(|| topic.to_owned());
            pauses.scopes.push(Scope { topic, partition: partition.parse().ok() });
        }
    }
    pauses.scopes.sort();
    Ok(pauses)
}
