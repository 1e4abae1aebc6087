//! A queue's `scale` table.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Error;
use crate::setting::Setting;
use crate::values::{Integer, TimeSpan};

type Replicas<const MIN: u64> = Integer<u32, MIN, 10_000>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub struct Scale {
    /// The fewest workers; may be 0.
    #[serde(with = "Replicas::<0>")]
    #[schemars(extend("default" = 1))]
    pub min: u32,
    /// The most workers.
    #[serde(with = "Replicas::<1>")]
    #[schemars(extend("default" = 10))]
    pub max: u32,
    /// How soon a backlog should be gone.
    #[serde(with = "TimeSpan::<1>")]
    #[schemars(extend("default" = "1m"))]
    pub drain_within: Duration,
    /// The wait before scaling down.
    #[serde(with = "TimeSpan::<0>")]
    #[schemars(extend("default" = "2m"))]
    pub cooldown: Duration,
    /// Bounds for ingestors.
    #[schemars(extend("default" = {}))]
    pub ingestors: Bounds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub struct Bounds {
    /// The fewest ingestors.
    #[serde(with = "Replicas::<0>")]
    #[schemars(extend("default" = 1))]
    pub min: u32,
    /// The most ingestors.
    #[serde(with = "Replicas::<1>")]
    #[schemars(extend("default" = 4))]
    pub max: u32,
}

impl Scale {
    pub(crate) fn check(self, table: &Setting) -> Result<Self, Error> {
        check_bounds(self.min, self.max, table)?;
        check_bounds(self.ingestors.min, self.ingestors.max, &table.at("ingestors"))?;
        Ok(self)
    }
}

fn check_bounds(min: u32, max: u32, table: &Setting) -> Result<(), Error> {
    if min > max {
        return Err(table.at("min").error(format!("{min} is above max, {max}; raise max")));
    }
    Ok(())
}
