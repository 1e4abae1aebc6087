//! A queue's `handler` table.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use offramp_core::Delivery;

use crate::node::{Node, Table};
use crate::priority::json_pointer;
use crate::secret::Show;
use crate::urls::{check_http_url, check_scheme, tls_file};
use crate::variables::is_variable_name;
use crate::{Error, Secret};

/// What is done with each message.
#[derive(Clone, Debug)]
pub enum Handler {
    Http(Http),
    Exec(Program),
    Pipe(Program),
    Postgres(Postgres),
    Noop(Noop),
    /// A handler in the user's own program.
    Rust,
}

#[derive(Clone, Debug)]
pub struct Http {
    pub url: Secret,
    /// By lower-case name.
    pub headers: BTreeMap<String, Secret>,
    pub content_type: String,
    pub batch: usize,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Program {
    /// The program and its arguments; never empty.
    pub command: Vec<Secret>,
    pub env: BTreeMap<String, Secret>,
}

#[derive(Clone, Debug)]
pub struct Postgres {
    pub url: Secret,
    pub statement: String,
    pub params: Vec<Param>,
    pub min_rows: u64,
    /// `table` or `schema.table`, of letters, digits and '_'.
    pub receipts_table: String,
    pub ca_file: Option<PathBuf>,
}

/// What a parameter of the statement is filled with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Param {
    Id,
    Topic,
    Partition,
    Offset,
    Key,
    Value,
    /// A JSON pointer into the value.
    Pointer(String),
}

#[derive(Clone, Debug)]
pub struct Noop {
    pub latency: Duration,
    /// Offsets divisible by this always fail; 0 for none.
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

    pub(crate) fn read(node: &Node, delivery: Delivery) -> Result<Self, Error> {
        let (name, table) = node.typed()?;
        Ok(match name {
            "http" => Self::Http(http(&table)?),
            "exec" => Self::Exec(program(&table)?),
            "pipe" => Self::Pipe(program(&table)?),
            "postgres" => Self::Postgres(postgres(&table, delivery)?),
            "noop" => Self::Noop(Noop {
                latency: table.get("latency").duration()?,
                fail_every: table.get("fail_every").integer()?,
            }),
            "rust" => Self::Rust,
            _ => unreachable!("the spec has a handler type {name} that is not read"),
        })
    }
}

fn program(table: &Table) -> Result<Program, Error> {
    let mut env = BTreeMap::new();
    for (name, node) in table.get("env").entries()? {
        if !is_variable_name(&name) {
            return Err(node.error("is not a variable's name; use letters, digits and '_'"));
        }
        if name.starts_with("MESSAGE_") || name == "TRACEPARENT" {
            return Err(node.error("Offramp sets such variables for each message; rename it"));
        }
        env.insert(name, node.secret(Show::Nothing, |value| Ok(value.to_owned()))?);
    }
    Ok(Program { command: table.get("command").command()?, env })
}

fn http(table: &Table) -> Result<Http, Error> {
    let url = table.get("url").secret(Show::Address, check_http_url)?;
    let mut headers = BTreeMap::new();
    for (name, node) in table.get("headers").entries()? {
        check_header_name(&name).map_err(|problem| node.error(problem))?;
        headers.insert(name, node.secret(Show::Nothing, check_header_value)?);
    }
    Ok(Http {
        ca_file: tls_file(&table.get("ca_file"), &url, "https")?,
        url,
        headers,
        content_type: table.get("content_type").parse(check_header_value)?,
        batch: table.get("batch").integer()?,
    })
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

fn postgres(table: &Table, delivery: Delivery) -> Result<Postgres, Error> {
    let receipts = table.get("receipts_table");
    if receipts.is_set() && delivery != Delivery::ExactlyOnce {
        return Err(receipts.error("receipts are kept only with delivery = \"exactly-once\""));
    }
    let params = table.get("params").list()?;
    Ok(Postgres {
        url: table.get("url").secret(Show::Address, check_database)?,
        statement: table.get("statement").text()?,
        params: params.iter().map(|node| node.parse(param)).collect::<Result<_, _>>()?,
        min_rows: table.get("min_rows").integer()?,
        receipts_table: receipts.parse(table_name)?,
        ca_file: table.get("ca_file").optional(Node::path)?,
    })
}

/// A URL, or libpq's `host=… user=…`.
fn check_database(text: &str) -> Result<String, String> {
    if text.contains('=') && !text.contains("://") {
        return Ok(text.trim().to_owned());
    }
    check_scheme(text, "postgres postgresql")
}

fn param(text: &str) -> Result<Param, String> {
    Ok(match text.to_lowercase().as_str() {
        "id" => Param::Id,
        "topic" => Param::Topic,
        "partition" => Param::Partition,
        "offset" => Param::Offset,
        "key" => Param::Key,
        "value" => Param::Value,
        _ => Param::Pointer(json_pointer(text).map_err(|problem| {
            format!("{problem}, or one of: id, topic, partition, offset, key, value")
        })?),
    })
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
