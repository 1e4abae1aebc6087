//! A queue's `handler` table.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use offramp_core::Delivery;
use offramp_fields::Field;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::command::check_command;
use crate::secret::Show;
use crate::setting::Setting;
use crate::shape::Keys;
use crate::statuses::{Status, check_statuses, statuses};
use crate::urls::{check_http_url, check_scheme, require_tls};
use crate::values::{Integer, TimeSpan, file_path, parse};
use crate::variables::is_variable_name;
use crate::{Error, Secret};

/// What is done with each message.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(tag = "type")]
pub enum Handler {
    Http(Http),
    Exec(Program),
    Pipe(Program),
    Postgres(Postgres),
    Noop(Noop),
    /// A handler in the user's own program.
    Rust,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Http {
    /// Where each message is POSTed.
    #[schemars(extend("x-example" = r#""http://localhost:8000/""#))]
    pub url: Secret,
    /// Headers for every request.
    ///
    /// Their names are in lower case.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Headers))]
    pub headers: BTreeMap<String, Secret>,
    /// The Content-Type of requests.
    #[serde(deserialize_with = "header_value")]
    #[schemars(extend("default" = "application/json"))]
    pub content_type: String,
    /// The most messages in one request.
    #[serde(with = "Integer::<usize, 1, 10_000>")]
    #[schemars(extend("default" = 1))]
    pub batch: usize,
    /// Statuses that mean busy; under at-most-once the default lacks 503.
    #[serde(deserialize_with = "statuses")]
    #[schemars(with = "Vec<Status>", extend("default" = [429, 503]))]
    pub busy_statuses: Vec<u16>,
    /// Statuses that mean reject.
    #[serde(deserialize_with = "statuses")]
    #[schemars(with = "Vec<Status>", extend("default" = []))]
    pub reject_statuses: Vec<u16>,
    /// Statuses that mean done, besides 2xx.
    #[serde(deserialize_with = "statuses")]
    #[schemars(with = "Vec<Status>", extend("default" = []))]
    pub done_statuses: Vec<u16>,
    /// A PEM file with the server's own certificate, or the private CA that signed it.
    #[serde(default, deserialize_with = "file_path")]
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Program {
    /// The program and its arguments; no shell is used.
    #[schemars(length(min = 1), extend("x-command" = true, "x-for-handler" = true))]
    #[schemars(extend("x-example" = r#"["./handle", "--verbose"]"#))]
    pub command: Vec<Secret>,
    /// Variables to set for the program, such as one that Offramp keeps from it.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Variables, "x-for-handler" = true))]
    pub env: BTreeMap<String, Secret>,
}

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

/// What a parameter of the statement is filled with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Param {
    Id,
    Partition,
    Offset,
    Value,
    Field(Field),
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Noop {
    /// How long each message takes.
    #[serde(with = "TimeSpan::<0>")]
    #[schemars(extend("default" = "0s"))]
    pub latency: Duration,
    /// Offsets divisible by this always fail; 0 for none.
    #[serde(with = "Integer::<u64, 0, { i64::MAX as u64 }>")]
    #[schemars(extend("default" = 0))]
    pub fail_every: u64,
}

impl Handler {
    /// Its `type` in the configuration.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Http(_) => "http",
            Self::Exec(_) => "exec",
            Self::Pipe(_) => "pipe",
            Self::Postgres(_) => "postgres",
            Self::Noop(_) => "noop",
            Self::Rust => "rust",
        }
    }

    pub(crate) fn check(mut self, table: &Setting, delivery: Delivery) -> Result<Self, Error> {
        match &mut self {
            Self::Http(http) => check_http(http, table, delivery)?,
            Self::Exec(program) | Self::Pipe(program) => check_program(program, table)?,
            Self::Postgres(postgres) => check_postgres(postgres, table, delivery)?,
            Self::Noop(_) | Self::Rust => {}
        }
        Ok(self)
    }
}

fn check_program(program: &mut Program, table: &Setting) -> Result<(), Error> {
    for (name, value) in &program.env {
        if !is_variable_name(name) {
            return Err(value.error("is not a variable's name; use letters, digits and '_'"));
        }
        if name.starts_with("MESSAGE_") || name == "TRACEPARENT" {
            return Err(value.error("Offramp sets such variables for each message; rename it"));
        }
    }
    check_command(&mut program.command, &table.at("command"))
}

fn check_http(http: &mut Http, table: &Setting, delivery: Delivery) -> Result<(), Error> {
    check_statuses(http, table, delivery)?;
    http.url.restrict(Show::Address, check_http_url)?;
    for (name, value) in &mut http.headers {
        check_header_name(name).map_err(|problem| value.error(problem))?;
        value.restrict(Show::Nothing, check_header_value)?;
    }
    require_tls(&table.at("ca_file"), &http.url, "https")
}

fn check_header_name(name: &str) -> Result<(), &'static str> {
    let is_token = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
    let ours = ["idempotency-key", "traceparent", "content-length", "transfer-encoding"];
    match name {
        "content-type" => Err("use the handler's content_type instead"),
        _ if ours.contains(&name) || name.starts_with("offramp-") => {
            Err("Offramp sets this header for each message; remove it")
        }
        _ if name.is_empty() || !name.chars().all(is_token) => {
            Err("is not a header name; use letters, digits and '-'")
        }
        _ => Ok(()),
    }
}

fn check_header_value(value: &str) -> Result<String, String> {
    if value.trim().contains(|c: char| c.is_control() && c != '\t') {
        return Err("a header cannot hold a line break or control character; remove it".to_owned());
    }
    Ok(value.trim().to_owned())
}

fn header_value<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    parse(from, check_header_value)
}

fn check_postgres(
    postgres: &mut Postgres,
    table: &Setting,
    delivery: Delivery,
) -> Result<(), Error> {
    let receipts = table.at("receipts_table");
    if receipts.is_written && delivery != Delivery::ExactlyOnce {
        return Err(receipts.error("receipts are kept only with delivery = \"exactly-once\""));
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
