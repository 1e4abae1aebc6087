//! What the types of the settings declare, read back from the JSON Schema that they derive.
//!
//! Besides `default`, a field can declare these with `#[schemars(extend(…))]`:
//!
//! | Keyword | Meaning |
//! |---|---|
//! | `x-example` | The TOML value that is suggested when a required setting is missing |
//! | `x-keys` | The [`Keys`] of a map |
//! | `x-command` | The list is a command, so text with commas is refused in its place |
//! | `x-unsplit` | Text in place of the list is one item, even if it has commas |
//! | `x-for-handler` | The handler may see the variables that this secret refers to |

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::names::loose;

/// What the keys of a map are, which decides how they may be spelled.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum Keys {
    Queues,
    Properties,
    Headers,
    Values,
    Topics,
    Variables,
    Tenants,
    Fields,
}

/// The schema of one setting. That of an unknown setting is null, and declares nothing.
#[derive(Clone, Copy)]
pub(crate) struct Shape(pub &'static Value);

impl Shape {
    pub fn root() -> Self {
        Self(&crate::schema::DERIVED)
    }

    pub fn has(self, keyword: &str) -> bool {
        self.0.get(keyword).is_some()
    }

    /// The variants of an enum with data, in their declared order, or else the shape itself.
    pub fn variants(self) -> impl Iterator<Item = Self> {
        let variants = self.0["oneOf"].as_array().or(self.0["anyOf"].as_array());
        variants.map_or(std::slice::from_ref(self.0), Vec::as_slice).iter().map(Self)
    }

    pub fn is_table(self) -> bool {
        self.variants().any(|variant| variant.0["type"] == "object")
    }

    pub fn requires(self, name: &str) -> bool {
        self.0["required"].as_array().is_some_and(|names| names.contains(&name.into()))
    }

    /// Whether this is a secret, or a list or map of secrets.
    pub fn holds_secret(self) -> bool {
        let candidates = [self.0, &self.0["items"], &self.0["additionalProperties"]];
        candidates.into_iter().any(|schema| Self(schema).has("x-secret"))
    }

    /// The keys and values of a map.
    pub fn entries(self) -> Option<(Keys, Self)> {
        let map = self.variants().find(|variant| variant.has("additionalProperties"))?.0;
        let keys = Keys::deserialize(&map["x-keys"]).expect("every map declares x-keys");
        Some((keys, Self(&map["additionalProperties"])))
    }

    /// The standard spelling of `key`, if it names a setting of this table.
    pub fn standard_key(self, key: &str) -> Option<&'static str> {
        let key = loose(key);
        self.settings().map(|(name, _)| name).find(|name| loose(name) == key)
    }

    /// The shape of a map's entry, or of the setting that has `key` as its standard spelling.
    pub fn child(self, key: &str) -> Self {
        let setting = || self.settings().find(|(name, _)| *name == key).map(|(_, shape)| shape);
        self.entries().map(|(_, shape)| shape).or_else(setting).unwrap_or(Self(&Value::Null))
    }

    /// The dotted path of every setting named `key` below this one.
    pub fn paths_to(self, key: &str) -> Vec<String> {
        let mut paths = Vec::from_iter(self.standard_key(key).map(str::to_owned));
        for (name, shape) in self.settings().chain(self.entries().map(|(_, s)| ("NAME", s))) {
            paths.extend(shape.paths_to(key).iter().map(|path| format!("{name}.{path}")));
        }
        paths.dedup();
        paths
    }

    /// The settings of a table, from all of its variants.
    fn settings(self) -> impl Iterator<Item = (&'static str, Self)> {
        let tables = self.variants().filter_map(|variant| variant.0["properties"].as_object());
        tables.flatten().map(|(name, schema)| (name.as_str(), Self(schema)))
    }
}
