//! Where the database is, and how its certificate is verified.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use rustls::RootCertStore;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::fault::{explain, is_idle_timeout};
use super::hosts::first_to_answer;

/// How long a server that has vanished without a word is waited for.
const SILENCE: Duration = Duration::from_secs(30);
/// How long one host is waited for before the next is tried.
const HOST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) struct Address {
    config: Config,
    tls: MakeRustlsConnect,
}

impl Address {
    /// The error never quotes the URL, which may hold a password.
    pub fn new(url: &str, ca_file: Option<&Path>) -> Result<Self, String> {
        if url.contains("sslrootcert") {
            return Err("give the authority's certificate as ca_file, not as sslrootcert".into());
        }
        // Every TLS connection is verified in full, so these ask for no more than "require".
        let url = ["sslmode=verify-full", "sslmode=verify-ca"]
            .iter()
            .fold(url.trim().to_owned(), |url, mode| url.replace(mode, "sslmode=require"));
        let mut config: Config = url.parse().map_err(|_| {
            "is not of the form postgres://USER:PASSWORD@HOST:PORT/DATABASE, or has an option \
             that is unknown; percent-encode the password's special characters"
        })?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err("names no host; write postgres://USER@HOST/DATABASE".into());
        }
        let tls = match (ca_file, config.get_ssl_mode()) {
            (Some(_), SslMode::Disable) => {
                return Err("has sslmode=disable, so ca_file has no effect; remove either".into());
            }
            (Some(path), _) => {
                config.ssl_mode(SslMode::Require);
                offramp_runtime::trust_only(path)?
            }
            (None, mode) => {
                let mut roots = RootCertStore::empty();
                if mode != SslMode::Disable {
                    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                }
                offramp_runtime::trust_authorities(roots)?
            }
        };
        if config.get_application_name().is_none() {
            config.application_name("offramp");
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(HOST_TIMEOUT);
        }
        if config.get_tcp_user_timeout().is_none() {
            config.tcp_user_timeout(SILENCE);
        }
        config.keepalives_idle(config.get_keepalives_idle().min(SILENCE));
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }

    /// `limit` is how long the caller waits. The connection closes when its task is dropped,
    /// whatever it was doing.
    pub async fn connect(
        &self,
        limit: Duration,
    ) -> Result<(Client, AbortOnDropHandle<()>), String> {
        let connect = |host: Config| async move { host.connect(self.tls.clone()).await };
        let (client, connection) =
            first_to_answer(&self.config, limit, connect).await.map_err(|error| {
                let error = explain(&error);
                match error.contains("certificate") {
                    true => format!(
                        "{error}; ca_file must name the certificate or its authority, and the URL a \
                         host in it, or else add sslmode=disable to go without TLS"
                    ),
                    false => error,
                }
            })?;
        let task = tokio::spawn(async {
            // Any other end is reported by the statement that meets it.
            if connection.await.is_err_and(|error| is_idle_timeout(&error)) {
                warn!(
                    "PostgreSQL ended a transaction that was idle for two thirds of the lease; \
                     if the handler needs that long between statements, raise the lease"
                );
            }
        });
        Ok((client, AbortOnDropHandle::new(task)))
    }

    /// Asks the server to end the statement that this client is running.
    pub async fn cancel(&self, client: &Client) {
        // If this fails, the server still rolls back once it finds the connection closed.
        let _ = client.cancel_token().cancel_query(self.tls.clone()).await;
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => name.clone(),
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => self.config.get_hostaddrs()[0].to_string(),
        };
        write!(f, "PostgreSQL at {host}:{}", self.config.get_ports().first().unwrap_or(&5432))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libpqs_strict_modes_require_tls() {
        for url in ["postgres://u:p@db/x?sslmode=verify-full", "host=db sslmode=verify-ca"] {
            let address = Address::new(url, None).unwrap();
            assert_eq!(address.config.get_ssl_mode(), SslMode::Require);
            assert_eq!(address.to_string(), "PostgreSQL at db:5432");
        }
    }

    #[test]
    fn a_host_has_three_seconds_unless_the_url_says_otherwise() {
        for (url, seconds) in [("host=a,b", 3), ("host=a,b connect_timeout=7", 7)] {
            let config = Address::new(url, None).unwrap().config;
            assert_eq!(config.get_connect_timeout(), Some(&Duration::from_secs(seconds)));
        }
    }

    #[test]
    fn a_wrong_url_is_refused_without_quoting_it() {
        for url in ["postgres://u:hunter2@db:port/x", "password=a hunter2=b", "user=hunter2"] {
            assert!(!Address::new(url, None).err().unwrap().contains("hunter2"), "{url}");
        }
    }
}
