//! Connects to the first host that responds, when a PostgreSQL URL names several.
//!
//! tokio-postgres also tries hosts in turn, but its `connect_timeout` covers only the TCP
//! handshake. It would never get past a frozen server, or a proxy with nothing behind it.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use tokio::time::timeout;
use tokio_postgres::config::{Host, LoadBalanceHosts};
use tokio_postgres::{Config, Error};

/// Starts on one host after another, so that all are tried within `limit`, the caller's timeout.
/// Earlier attempts keep running and can still win, since a host may only be slow or have a second
/// address.
pub(super) async fn connect_to_first_responding<T, F: Future<Output = Result<T, Error>>>(
    config: &Config,
    limit: Duration,
    connect: impl Fn(Config) -> F,
) -> Result<T, Error> {
    let mut hosts = split(config);
    if config.get_load_balance_hosts() == LoadBalanceHosts::Random {
        hosts.sort_by_cached_key(|_| RandomState::new().hash_one(0));
    }
    let share = limit / hosts.len() as u32;
    let turn = config.get_connect_timeout().map_or(share, |&turn| turn.min(share));
    let last = hosts.pop().expect("there is at least one host");
    let mut attempts = FuturesUnordered::new();
    for host in hosts {
        attempts.push(connect(host));
        if let Ok(Ok(connection)) = timeout(turn, first_success(&mut attempts)).await {
            return Ok(connection);
        }
    }
    attempts.push(connect(last));
    first_success(&mut attempts).await
}

/// Returns the first successful attempt, or the last error if all fail.
async fn first_success<T>(
    attempts: &mut (impl Stream<Item = Result<T, Error>> + Unpin),
) -> Result<T, Error> {
    let mut failure = None;
    while let Some(result) = attempts.next().await {
        match result {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.expect("an attempt was just added"))
}

/// Makes one configuration for each host. If the lists of hosts, addresses and ports do not match,
/// the configuration stays whole, so that tokio-postgres reports the mistake.
fn split(config: &Config) -> Vec<Config> {
    let (hosts, addresses, ports) =
        (config.get_hosts(), config.get_hostaddrs(), config.get_ports());
    let count = hosts.len().max(addresses.len());
    let lists_match = [hosts.len(), addresses.len()].iter().all(|len| [0, count].contains(len))
        && [0, 1, count].contains(&ports.len());
    if count < 2 || !lists_match {
        return vec![config.clone()];
    }
    let only = |n: usize| {
        let mut one = without_hosts(config);
        if let Some(host) = hosts.get(n) {
            match host {
                Host::Tcp(name) => one.host(name),
                Host::Unix(folder) => one.host_path(folder),
            };
        }
        if let Some(&address) = addresses.get(n) {
            one.hostaddr(address);
        }
        if let Some(&port) = ports.get(n).or(ports.first()) {
            one.port(port);
        }
        one
    };
    (0..count).map(only).collect()
}

/// Copies every option but the hosts and ports, because `Config` has no way to remove a host.
fn without_hosts(config: &Config) -> Config {
    let mut copy = Config::new();
    copy.ssl_mode(config.get_ssl_mode())
        .ssl_negotiation(config.get_ssl_negotiation())
        .channel_binding(config.get_channel_binding())
        .target_session_attrs(config.get_target_session_attrs())
        .load_balance_hosts(config.get_load_balance_hosts())
        .keepalives(config.get_keepalives())
        .keepalives_idle(config.get_keepalives_idle());
    config.get_user().map(|user| copy.user(user));
    config.get_password().map(|password| copy.password(password));
    config.get_dbname().map(|name| copy.dbname(name));
    config.get_options().map(|options| copy.options(options));
    config.get_application_name().map(|name| copy.application_name(name));
    config.get_connect_timeout().map(|&time| copy.connect_timeout(time));
    config.get_tcp_user_timeout().map(|&time| copy.tcp_user_timeout(time));
    config.get_keepalives_interval().map(|time| copy.keepalives_interval(time));
    config.get_keepalives_retries().map(|count| copy.keepalives_retries(count));
    copy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_keeps_its_port_and_every_option() {
        let config = |hosts: &str| -> Config {
            let options = "user=u password=p dbname=d options=-cx=y application_name=a \
                sslmode=require sslnegotiation=direct channel_binding=require connect_timeout=1 \
                tcp_user_timeout=2 keepalives=0 keepalives_idle=3 keepalives_interval=4 \
                keepalives_retries=5 target_session_attrs=read-write load_balance_hosts=random";
            format!("{hosts} {options}").parse().unwrap()
        };
        let check = |all, each: &[&str]| {
            assert_eq!(split(&config(all)), Vec::from_iter(each.iter().copied().map(config)));
        };
        check("host=a,/b port=1,2", &["host=a port=1", "host=/b port=2"]);
        check("host=a,b port=1", &["host=a port=1", "host=b port=1"]);
        check("host=a,b hostaddr=::1,::2", &["host=a hostaddr=::1", "host=b hostaddr=::2"]);
        check("host=a,b,c port=1,2", &["host=a,b,c port=1,2"]);
    }
}
