//! The settings outside the queues.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};

use crate::node::Node;
use crate::secret::Show;
use crate::urls::{check_http_url, check_scheme, tls_file};
use crate::{Error, Secret, properties};

#[derive(Clone, Debug)]
pub struct Kafka {
    /// Comma-separated. Not secret, so it prints whole, but workers never expand it.
    pub brokers: Secret,
    pub properties: BTreeMap<String, Secret>,
    pub cluster_id: ClusterId,
}

/// The id that the brokers have given for their cluster, once some service has asked them. Clones
/// share it, which is how a worker learns it from a committer in the same process.
#[derive(Clone, Debug, Default)]
pub struct ClusterId(Arc<RwLock<Option<Arc<str>>>>);

impl ClusterId {
    pub fn get(&self) -> Option<Arc<str>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set(&self, id: &str) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Some(id.into());
    }
}

#[derive(Clone, Debug)]
pub struct Redis {
    pub url: Secret,
    pub prefix: String,
    pub deployment: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// Set together with `key_file`.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub sentinel_user: Option<String>,
    pub sentinel_password: Option<Secret>,
}

#[derive(Clone, Debug)]
pub struct Nats {
    pub url: Secret,
    pub ca_file: Option<PathBuf>,
    pub credentials_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Telemetry {
    pub otlp: Option<Secret>,
    /// The share traced of messages that carry no `traceparent`.
    pub sample: f64,
}

#[derive(Clone, Debug)]
pub struct Console {
    pub listen: SocketAddr,
    /// Nobody asked for this address, so finding it taken is no error.
    pub listen_is_default: bool,
    pub token: Option<Secret>,
    /// Where a trace is shown, with `{trace_id}` for its id.
    pub trace_url: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Scaler {
    Process,
    /// A program and its arguments, with `{queue}`, `{service}` and `{desired}` still in them.
    Command(Vec<Secret>),
}

impl Kafka {
    /// The same settings, for a client that must contact nobody.
    pub fn without_brokers(&self) -> Self {
        Self { brokers: self.brokers.emptied(), ..self.clone() }
    }

    pub(crate) fn read(node: &Node) -> Result<Self, Error> {
        let table = node.table()?;
        let brokers = table.get("brokers");
        let listed = brokers.list()?.iter().map(Node::raw).collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            brokers: brokers.secret_from(listed.join(","), Show::All, check_brokers)?,
            properties: properties::read(&table.get("properties"))?,
            cluster_id: ClusterId::default(),
        })
    }
}

impl Redis {
    pub(crate) fn read(node: &Node) -> Result<Self, Error> {
        let table = node.table()?;
        let url = table.get("url").secret(Show::Address, |url| {
            let schemes = "redis rediss redis+sentinel rediss+sentinel redis+cluster \
                           rediss+cluster redis+unix";
            check_scheme(url, schemes)
        })?;
        let prefix = table.get("prefix").parse(|prefix| {
            if prefix.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c)) {
                return Ok(prefix.to_owned());
            }
            Err(format!("{prefix:?} may hold only letters, digits and _ - . : /"))
        })?;
        for (name, needs) in [
            ("cert_file", "key_file"),
            ("key_file", "cert_file"),
            ("sentinel_user", "sentinel_password"),
        ] {
            if table.get(name).is_set() && !table.get(needs).is_set() {
                return Err(table.get(name).error(format!("needs redis.{needs} too")));
            }
        }
        let password = table.get("sentinel_password");
        if password.is_set() && url.literal().is_some_and(|url| !url.contains("+sentinel://")) {
            return Err(
                password.error("has no effect unless the url starts with redis+sentinel://")
            );
        }
        let file = |name| tls_file(&table.get(name), &url, "rediss");
        Ok(Self {
            deployment: table.get("deployment").optional(Node::text)?,
            ca_file: file("ca_file")?,
            cert_file: file("cert_file")?,
            key_file: file("key_file")?,
            sentinel_user: table.get("sentinel_user").optional(Node::text)?,
            sentinel_password: password
                .optional(|node| node.secret(Show::Nothing, |word| Ok(word.to_owned())))?,
            url,
            prefix,
        })
    }
}

impl Nats {
    pub(crate) fn read(node: &Node) -> Result<Self, Error> {
        let table = node.table()?;
        Ok(Self {
            url: table.get("url").secret(Show::Address, |url| check_scheme(url, "nats tls"))?,
            ca_file: table.get("ca_file").optional(Node::path)?,
            credentials_file: table.get("credentials_file").optional(Node::path)?,
        })
    }
}

impl Telemetry {
    pub(crate) fn read(node: &Node) -> Result<Self, Error> {
        let table = node.table()?;
        Ok(Self {
            otlp: table.get("otlp").optional(|node| node.secret(Show::Address, check_http_url))?,
            sample: table.get("sample").fraction()?,
        })
    }
}

impl Console {
    pub(crate) fn read(node: &Node) -> Result<Self, Error> {
        let table = node.table()?;
        let node = table.get("listen");
        let listen = node.parse(socket_address)?;
        let token = table.get("token").optional(|node| node.secret(Show::Nothing, check_token))?;
        if token.is_none() && !listen.ip().is_loopback() {
            return Err(node.error(format!(
                "{listen} is open to other machines, so console.token must be set too"
            )));
        }
        let trace_url = table.get("trace_url").optional(|node| node.parse(check_trace_url))?;
        Ok(Self { listen, listen_is_default: !node.is_set(), token, trace_url })
    }
}

impl Scaler {
    pub(crate) fn read(node: &Node) -> Result<Self, Error> {
        let ("command", table) = node.typed()? else { return Ok(Self::Process) };
        let node = table.get("command");
        let command = node.command()?;
        if command.iter().all(|word| word.literal().is_some_and(|w| !w.contains("{desired}"))) {
            return Err(node.error("never passes on the count; put {desired} in an argument"));
        }
        Ok(Self::Command(command))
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

fn check_brokers(text: &str) -> Result<String, String> {
    let brokers: Vec<&str> = text.split(',').map(str::trim).filter(|b| !b.is_empty()).collect();
    let is_address = |broker: &&str| {
        let address = broker.split_once("://").map_or(*broker, |(_, address)| address);
        let port = address.rsplit_once(':').filter(|_| !address.ends_with(']'));
        !address.contains(|c: char| c.is_whitespace() || "@/;\"'".contains(c))
            && port.is_none_or(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    };
    if brokers.is_empty() || !brokers.iter().all(is_address) {
        return Err("must be host:port, or several with commas between them; \
                    credentials go in kafka.properties"
            .to_owned());
    }
    Ok(brokers.join(","))
}

fn check_trace_url(url: &str) -> Result<String, String> {
    if !url.contains("{trace_id}") {
        return Err(
            "must hold {trace_id}, as in http://localhost:16686/trace/{trace_id}".to_owned()
        );
    }
    check_http_url(url)
}

fn check_token(token: &str) -> Result<String, String> {
    match token.trim() {
        "" => Err("is empty, which would let anyone in; set a long random text".to_owned()),
        token if token.chars().all(|c| c.is_ascii_graphic()) => Ok(token.to_owned()),
        _ => Err("travels in a header, so it may hold only ASCII without spaces".to_owned()),
    }
}
