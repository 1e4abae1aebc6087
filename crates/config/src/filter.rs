//! A queue's `filter` table.

use std::collections::BTreeMap;

use figment::value::{Num, Value};
use offramp_fields::{Condition, Filter};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::Error;
use crate::setting::Setting;
use crate::shape::Keys;
use crate::values::Template;
use crate::variables::expand;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct FilterSettings {
    /// Fields, each with a value or a list of them. A message runs only if all match.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Fields))]
    only: BTreeMap<String, Values>,
    /// Likewise. A message does not run if any matches.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Fields))]
    except: BTreeMap<String, Values>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(extend("type" = ["array", "string", "number", "boolean"], "x-unsplit" = true))]
struct Values(Vec<Text>);

/// Unlike other text it may be empty, and keeps its spaces.
#[derive(JsonSchema)]
#[schemars(with = "String", description = "", extend("type" = ["string", "number", "boolean"]))]
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        expand(&Template::deserialize(from)?.text).map(Self).map_err(serde::de::Error::custom)
    }
}

impl FilterSettings {
    pub fn resolve(self, table: &Setting) -> Result<Filter, Error> {
        let mut conditions = Vec::new();
        for (list, fields) in [("only", self.only), ("except", self.except)] {
            for (name, Values(values)) in fields {
                let setting = table.at(list).at(&name);
                let field = name.parse().map_err(|problem| setting.error(problem))?;
                if setting
                    .items()?
                    .iter()
                    .any(|of| matches!(of.value, Some(Value::Num(_, Num::F64(_)))))
                {
                    return Err(setting
                        .error("is compared as text, so put a number with a point in quotes"));
                }
                if values.is_empty() {
                    return Err(
                        setting.error("is an empty list, which matches nothing; add a value")
                    );
                }
                let values = values.into_iter().map(|Text(text)| text).collect();
                conditions.push(Condition { field, values, must_match: list == "only" });
            }
        }
        if conditions.is_empty() {
            return Err(table.error("has no condition; add only or except, or remove it"));
        }
        Ok(Filter::new(conditions))
    }
}
