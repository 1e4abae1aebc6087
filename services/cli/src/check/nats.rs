//! The part of `offramp check` that tries NATS: its address, its certificate and the login.

use offramp_config::Config;
use offramp_nats::Server;

use super::Findings;

pub async fn check(config: &Config) -> anyhow::Result<Findings> {
    let mut findings = Findings::default();
    if let Some(nats) = &config.nats {
        let server = Server::new(nats)?;
        match server.check().await {
            Ok(version) => findings.ok(format_args!("{}: version {version}", server.name())),
            Err(error) => findings.fail(format_args!("{}: {error}", server.name())),
        }
    }
    Ok(findings)
}
