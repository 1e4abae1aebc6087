//! The settings of an `http` handler.

use std::collections::BTreeMap;
use std::path::PathBuf;

use offramp_core::Delivery;
use offramp_fields::UrlTemplate;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::secret::Show;
use crate::setting::Setting;
use crate::shape::Keys;
use crate::statuses::{Status, check_statuses, statuses};
use crate::urls::{check_http_url, check_scheme, require_tls};
use crate::values::{Integer, file_path, parse};
use crate::{Error, OnTombstone, Secret};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Http {
    /// Where each message is sent; its path and query may have fields in braces.
    #[schemars(extend("x-example" = r#""http://localhost:8000/""#))]
    pub url: Secret,
    /// POST, PUT, PATCH or DELETE.
    #[schemars(extend("default" = "POST"))]
    pub method: Method,
    /// For a null value: "skip", or a table with method, url and done_statuses.
    pub on_tombstone: Option<OnTombstone<TombstoneRequest>>,
    /// Headers for every request.
    ///
    /// Their names are in lower case.
    #[schemars(extend("default" = {}, "x-keys" = Keys::Headers))]
    pub headers: BTreeMap<String, Secret>,
    /// The Content-Type of requests.
    #[serde(deserialize_with = "header_value")]
    #[schemars(extend("default" = "application/json"))]
    pub content_type: String,
    /// The record's headers that are passed on; all by default.
    pub record_headers: Option<Vec<String>>,
    /// Send a CloudEvent as its HTTP binding says.
    #[schemars(extend("default" = false))]
    pub cloudevents: bool,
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

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Method {
    Post,
    Put,
    Patch,
    Delete,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct TombstoneRequest {
    /// The method, if it is not the handler's.
    pub method: Option<Method>,
    /// The URL, if it is not the handler's. It must be on the same server.
    pub url: Option<Secret>,
    /// Further statuses that mean done, such as 404.
    #[serde(deserialize_with = "statuses")]
    #[schemars(with = "Vec<Status>", extend("default" = []))]
    pub done_statuses: Vec<u16>,
}

pub(crate) fn check_http(
    http: &mut Http,
    table: &Setting,
    delivery: Delivery,
) -> Result<(), Error> {
    check_statuses(http, table, delivery)?;
    let single = "needs a request for each message; remove it, or remove batch";
    if http.batch > 1 && http.cloudevents {
        return Err(table.at("cloudevents").error(single));
    }
    http.url.restrict(Show::Address, if http.batch > 1 { check_batch_url } else { check_url })?;
    if let Some(OnTombstone::Instead(request)) = &mut http.on_tombstone {
        if http.batch > 1 {
            return Err(table.at("on_tombstone").error(single));
        }
        if let Some(url) = &mut request.url {
            url.restrict(Show::Address, check_url)?;
        }
    }
    for (name, value) in &mut http.headers {
        check_header_name(name).map_err(|problem| value.error(problem))?;
        value.restrict(Show::Nothing, check_header_value)?;
    }
    require_tls(&table.at("ca_file"), &http.url, "https")
}

fn check_url(url: &str) -> Result<String, String> {
    let url = check_scheme(url, "http https")?;
    check_http_url(&UrlTemplate::parse(&url)?.sample())?;
    Ok(url)
}

fn check_batch_url(url: &str) -> Result<String, String> {
    let url = check_url(url)?;
    if UrlTemplate::parse(&url)?.has_fields() {
        return Err("a field needs a request for each message; remove it, or remove batch".into());
    }
    Ok(url)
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
