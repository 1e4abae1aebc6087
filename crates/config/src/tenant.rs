//! A queue's `tenant` table.

use std::collections::BTreeMap;

use offramp_core::{MAX_TENANT_BYTES, TenantLimits, TenantRules};
use offramp_fields::Field;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Error;
use crate::setting::Setting;
use crate::shape::Keys;
use crate::values::{FieldName, Integer, Rate};

/// How a queue tells its tenants apart, and what each may use.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenancy {
    pub field: Field,
    pub rules: TenantRules,
}

type Concurrency = Integer<u32, 1, 1_000_000>;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct TenantSettings {
    /// The field that names a message's tenant.
    #[schemars(extend("x-example" = r#""/tenant""#))]
    field: FieldName,
    /// Messages at once for each tenant, across all workers.
    concurrency: Option<Concurrency>,
    /// Attempts started for each tenant, across all workers, such as 50/s.
    rate_limit: Option<Rate>,
    /// Settings for single tenants, by name.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Tenants))]
    overrides: BTreeMap<String, Override>,
}

#[derive(Deserialize, JsonSchema)]
struct Override {
    /// Its share of the handler time, up to 1000; other tenants have 1.
    #[schemars(extend("default" = 1))]
    weight: Integer<u32, 1, 1000>,
    /// Replaces tenant.concurrency.
    concurrency: Option<Concurrency>,
    /// Replaces tenant.rate_limit.
    rate_limit: Option<Rate>,
}

impl TenantSettings {
    pub fn resolve(self, table: &Setting) -> Result<Tenancy, Error> {
        let limits = TenantLimits {
            concurrency: self.concurrency.map(|most| most.0),
            rate_limit: self.rate_limit.map(|rate| rate.0),
            ..TenantLimits::default()
        };
        let mut overrides = BTreeMap::new();
        for (name, own) in self.overrides {
            if name.len() > MAX_TENANT_BYTES {
                return Err(table.at("overrides").at(&name).error(format!(
                    "no tenant has a name of more than {MAX_TENANT_BYTES} bytes; shorten it"
                )));
            }
            let own = TenantLimits {
                weight: own.weight.0,
                concurrency: own.concurrency.map(|most| most.0).or(limits.concurrency),
                rate_limit: own.rate_limit.map(|rate| rate.0).or(limits.rate_limit),
            };
            overrides.insert(name, own);
        }
        Ok(Tenancy { field: self.field.0, rules: TenantRules { limits, overrides } })
    }
}
