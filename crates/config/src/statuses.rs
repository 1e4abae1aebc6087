//! The lists of an `http` handler that give statuses another outcome than their usual one.

use offramp_core::Delivery;
use serde::{Deserialize, Deserializer};

use crate::setting::Setting;
use crate::values::Integer;
use crate::{Error, Http};

/// No response ends with a status below 200.
pub(crate) type Status = Integer<u16, 200, 599>;

pub(crate) fn statuses<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u16>, D::Error> {
    Ok(Vec::<Status>::deserialize(from)?.into_iter().map(|status| status.0).collect())
}

/// Fits the default of `busy_statuses` to the other settings, and refuses a status in two lists.
pub(crate) fn check_statuses(
    http: &mut Http,
    table: &Setting,
    delivery: Delivery,
) -> Result<(), Error> {
    let Http { busy_statuses, reject_statuses, done_statuses, .. } = http;
    if !table.at("busy_statuses").is_written {
        // A proxy also sends 503 when it has lost the handler's response, so that is busy only if
        // the message may be delivered twice.
        busy_statuses.retain(|&status| status != 503 || delivery != Delivery::AtMostOnce);
        busy_statuses.retain(|of| !reject_statuses.contains(of) && !done_statuses.contains(of));
    }
    let lists = [
        ("busy_statuses", busy_statuses),
        ("reject_statuses", reject_statuses),
        ("done_statuses", done_statuses),
    ];
    for (position, (name, list)) in lists.iter().enumerate() {
        for (other_name, other) in &lists[..position] {
            if let Some(status) = list.iter().find(|status| other.contains(status)) {
                return Err(table.at(name).error(format!(
                    "{status} is also in {other_name}, and can have only one outcome; remove it \
                     from one of them"
                )));
            }
        }
    }
    Ok(())
}
