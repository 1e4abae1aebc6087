//! The settings of a `postgres` handler.

use std::path::PathBuf;

use offramp_core::Delivery;
use offramp_fields::Field;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::secret::Show;
use crate::setting::Setting;
use crate::urls::check_scheme;
use crate::values::{Integer, file_path, parse};
use crate::{Error, OnTombstone, Secret};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Postgres {
    /// The database.
    #[schemars(extend("x-example" = r#""postgres://user@localhost/db""#))]
    pub url: Secret,
    /// Run for each message.
    #[schemars(extend("x-example" = r#""INSERT INTO events VALUES ($1)""#))]
    pub statement: String,
    /// For $1, $2 and so on: id, partition, offset, value or a field.
    #[schemars(with = "Vec<String>", extend("default" = []))]
    pub params: Vec<Param>,
    /// What a field that the record lacks does: "reject", or "null" to pass NULL.
    #[schemars(extend("default" = "reject"))]
    pub missing: Missing,
    /// For a null value: "skip", or a table with a statement and params of its own.
    pub on_tombstone: Option<OnTombstone<TombstoneStatement>>,
    /// Fewer affected rows are a failure.
    #[serde(with = "Integer::<u64, 0, { u32::MAX as u64 }>")]
    #[schemars(extend("default" = 0))]
    pub min_rows: u64,
    /// Where exactly-once keeps its receipts.
    ///
    /// It is `table` or `schema.table`, of letters, digits and '_'.
    #[serde(deserialize_with = "receipts_table")]
    #[schemars(extend("default" = "offramp_receipts"))]
    pub receipts_table: String,
    /// A PEM file with the server's own certificate, or the private CA that signed it.
    #[serde(default, deserialize_with = "file_path")]
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Missing {
    Reject,
    Null,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct TombstoneStatement {
    /// Run for each tombstone.
    #[schemars(extend("x-example" = r#""DELETE FROM items WHERE id = $1""#))]
    pub statement: String,
    /// For $1, $2 and so on.
    #[schemars(with = "Vec<String>", extend("default" = []))]
    pub params: Vec<Param>,
}

/// What a parameter of the statement is filled with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Param {
    Id,
    Partition,
    Offset,
    Value,
    Field(Field),
}

pub(crate) fn check_postgres(
    postgres: &mut Postgres,
    table: &Setting,
    delivery: Delivery,
) -> Result<(), Error> {
    let receipts = table.at("receipts_table");
    if receipts.is_written && delivery != Delivery::ExactlyOnce {
        return Err(receipts.error("receipts are kept only with delivery = \"exactly-once\""));
    }
    if let Some(OnTombstone::Instead(instead)) = &postgres.on_tombstone {
        for param in &instead.params {
            if let Param::Field(field) = param
                && field.lies_in_value()
            {
                return Err(table.at("on_tombstone").error(format!(
                    "a tombstone has no value, and so no {field}; in params, write key or \
                     key:/POINTER"
                )));
            }
        }
    }
    postgres.url.restrict(Show::Address, check_database)
}

/// A URL, or libpq's `host=… user=…`.
fn check_database(text: &str) -> Result<String, String> {
    if text.contains('=') && !text.contains("://") {
        return Ok(text.trim().to_owned());
    }
    check_scheme(text, "postgres postgresql")
}

impl<'de> Deserialize<'de> for Param {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        parse(from, param)
    }
}

fn param(text: &str) -> Result<Param, String> {
    Ok(match text.to_lowercase().as_str() {
        "id" => Param::Id,
        "partition" => Param::Partition,
        "offset" => Param::Offset,
        "value" => Param::Value,
        _ => Param::Field(text.parse().map_err(|problem| {
            format!("{problem}; params also takes id, partition, offset and value")
        })?),
    })
}

fn receipts_table<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    parse(from, table_name)
}

/// Checks the name of a table of receipts.
pub fn table_name(text: &str) -> Result<String, String> {
    let is_identifier = |part: &str| {
        part.len() <= 56
            && part.starts_with(|c: char| !c.is_ascii_digit())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if text.splitn(2, '.').all(is_identifier) {
        return Ok(text.to_owned());
    }
    Err(format!("{text:?} is not table or schema.table, each of up to 56 letters, digits and '_'"))
}
