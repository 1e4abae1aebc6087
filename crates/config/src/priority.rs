//! A queue's `priority` table.

use std::collections::BTreeMap;

use offramp_core::{Priority, PriorityRules};
use offramp_fields::Field;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::setting::Setting;
use crate::shape::Keys;
use crate::values::{FieldName, Integer, text_or_none};
use crate::{Error, Topics};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct PrioritySettings {
    /// At most 8 names, most urgent first.
    #[schemars(extend("default" = ["high", "normal", "low"]))]
    levels: Vec<String>,
    /// The level of a message that no rule matches.
    #[schemars(extend("default" = "normal"))]
    default: String,
    /// The header that names the level; "" for none.
    #[serde(deserialize_with = "text_or_none")]
    #[schemars(extend("default" = "priority"))]
    header: Option<String>,
    /// The field that names the level.
    field: Option<FieldName>,
    /// Levels for header or field values that are not level names.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Values))]
    values: BTreeMap<String, String>,
    /// Levels by topic.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Topics))]
    topics: BTreeMap<String, String>,
    /// A share for each level, instead of strict priority.
    weights: Option<Vec<Integer<u32, 1, 1_000_000>>>,
}

impl PrioritySettings {
    pub fn field(&self) -> Option<Field> {
        self.field.as_ref().map(|name| name.0.clone())
    }

    /// The rules, and the weights if there are any.
    pub fn resolve(
        self,
        table: &Setting,
        topics: &Topics,
    ) -> Result<(PriorityRules, Option<Vec<u32>>), Error> {
        let levels = levels(&self.levels).map_err(|problem| table.at("levels").error(problem))?;
        let listed = levels.join(", ");
        let level = |name: &str, setting: &Setting| {
            let index = levels.iter().position(|level| *level == name.to_lowercase());
            let unknown =
                || setting.error(format!("{name:?} is not a level; set one of: {listed}"));
            index.map(|index| Priority(index as u8)).ok_or_else(unknown)
        };
        let mut rules = PriorityRules {
            levels: levels.clone(),
            default: level(&self.default, &table.at("default"))?,
            field: self.field().as_ref().map(Field::to_string),
            header: self.header,
            ..PriorityRules::default()
        };
        let (by_value, by_topic) = (table.at("values"), table.at("topics"));
        for (value, name) in self.values {
            let entry = by_value.at(&value);
            if levels.contains(&value) {
                return Err(
                    entry.error("is itself a level, and always means that level; remove it")
                );
            }
            if rules.header.is_none() && rules.field.is_none() {
                return Err(entry.error("has no effect without a header or field to read; set one"));
            }
            rules.values.insert(value, level(&name, &entry)?);
        }
        for (topic, name) in self.topics {
            let entry = by_topic.at(&topic);
            rules.topics.insert(topics.find(&topic, &entry)?, level(&name, &entry)?);
        }
        if self.weights.as_ref().is_some_and(|weights| weights.len() != levels.len()) {
            return Err(table
                .at("weights")
                .error(format!("needs one number for each of: {listed}")));
        }
        Ok((rules, self.weights.map(|weights| weights.iter().map(|weight| weight.0).collect())))
    }
}

fn levels(names: &[String]) -> Result<Vec<String>, String> {
    if !(1..=Priority::LIMIT).contains(&names.len()) {
        return Err(format!("must list from 1 to {} levels", Priority::LIMIT));
    }
    let mut levels = Vec::new();
    for name in names.iter().map(|name| name.to_lowercase()) {
        // Level names must be valid in HTTP headers and metric labels.
        if name.len() > 32 || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        {
            return Err(format!(
                "{name:?} is not a level name; use up to 32 letters, digits, '.', '_' and '-', \
                 and map other values in priority.values"
            ));
        }
        if levels.contains(&name) {
            return Err(format!("{name:?} is listed twice; keep one"));
        }
        levels.push(name);
    }
    Ok(levels)
}
