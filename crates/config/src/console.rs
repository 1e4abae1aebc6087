//! The `console` table.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::secret::Show;
use crate::setting::Setting;
use crate::urls::check_http_url;
use crate::values::parse;
use crate::{Error, Secret};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Console {
    /// The address to serve on.
    #[serde(deserialize_with = "listen")]
    #[schemars(extend("default" = "127.0.0.1:8470"))]
    pub listen: SocketAddr,
    /// Whether `listen` was left out, in which case it is no error if the address is in use.
    #[serde(skip)]
    pub listen_is_default: bool,
    /// The bearer token; needed beyond loopback.
    pub token: Option<Secret>,
    /// Where the dashboard links a trace, with `{trace_id}` for its id.
    #[serde(default, deserialize_with = "trace_url")]
    pub trace_url: Option<String>,
}

impl Console {
    pub(crate) fn check(mut self, table: &Setting) -> Result<Self, Error> {
        let listen = table.at("listen");
        if let Some(token) = &mut self.token {
            token.restrict(Show::Nothing, check_token)?;
        } else if !self.listen.ip().is_loopback() {
            return Err(listen.error(format!(
                "{} is open to other machines, so console.token must be set too",
                self.listen
            )));
        }
        Ok(Self { listen_is_default: !listen.is_written, ..self })
    }
}

/// Reads `127.0.0.1:8470`, `localhost:8470`, `8470` (loopback) or `:8470` (every interface).
pub fn parse_listen(text: &str) -> Result<SocketAddr, Error> {
    socket_address(text.trim()).map_err(Error::new)
}

fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("localhost", text));
    let host = match host {
        "" => "0.0.0.0",
        host if host.eq_ignore_ascii_case("localhost") => "127.0.0.1",
        host => host,
    };
    (format!("{host}:{port}").parse())
        .map_err(|_| format!("{text:?} is not an IP address and port, such as 127.0.0.1:8470"))
}

fn listen<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    parse(from, socket_address)
}

fn trace_url<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    parse(from, |url| {
        if url.contains("{trace_id}") {
            return check_http_url(url).map(Some);
        }
        Err("must hold {trace_id}, as in http://localhost:16686/trace/{trace_id}".to_owned())
    })
}

fn check_token(token: &str) -> Result<String, String> {
    match token.trim() {
        "" => Err("is empty, which would let anyone in; set a long random text".to_owned()),
        token if token.chars().all(|c| c.is_ascii_graphic()) => Ok(token.to_owned()),
        _ => Err("travels in a header, so it may hold only ASCII without spaces".to_owned()),
    }
}
