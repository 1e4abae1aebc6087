//! Parses `redis.url` into the nodes, topology and login that a connection needs. No error quotes
//! the URL, since any part of it may be a misplaced password.

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};

use super::dialer::Node;

#[derive(Debug)]
pub(super) struct RedisUrl {
    pub topology: Topology,
    /// Never empty.
    pub nodes: Vec<Node>,
    pub tls: bool,
    /// The user, the password and the database.
    pub login: RedisConnectionInfo,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Topology {
    Single,
    Sentinel { service: String },
    Cluster,
}

impl RedisUrl {
    /// This does not use a URL parser, since those accept neither several hosts nor a password with
    /// `/` or `#` in it, which one taken from an environment variable may have.
    pub fn parse(url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.split_once("://").ok_or("must start with redis://")?;
        let (base, kind) = scheme.split_once('+').unwrap_or((scheme, ""));
        if kind == "unix" {
            return Self::unix(url);
        }
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if rest.contains(['?', '#']) {
            return Err("takes no options after ? or #; for a private CA set redis.ca_file");
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let path = path.trim_end_matches('/');
        let (topology, default_port, database) = match kind {
            "sentinel" if path.is_empty() => {
                return Err("must end with the primary's name, as in redis+sentinel://a,b/name");
            }
            "sentinel" => {
                let (service, database) = path.split_once('/').unwrap_or((path, ""));
                (Topology::Sentinel { service: decode(service)? }, 26379, database)
            }
            "cluster" if !matches!(path, "" | "0") => {
                return Err("names a database, but a cluster has only one; see redis.prefix");
            }
            "cluster" => (Topology::Cluster, 6379, ""),
            _ if hosts.contains(',') => {
                return Err(
                    "names several hosts; start it with redis+sentinel:// or redis+cluster://",
                );
            }
            _ => (Topology::Single, 6379, path),
        };
        let nodes = hosts.split(',').map(|host| node(host.trim(), default_port));
        let nodes = nodes.collect::<Option<_>>().ok_or("each host must be HOST or HOST:PORT")?;
        Ok(Self { topology, nodes, tls: base == "rediss", login: login(credentials, database)? })
    }

    fn unix(url: &str) -> Result<Self, &'static str> {
        const FORM: &str = "must look like redis+unix:///run/redis.sock?db=0&pass=PASSWORD";
        let info = url.into_connection_info().map_err(|_| FORM)?;
        let ConnectionAddr::Unix(path) = info.addr() else { return Err(FORM) };
        let (nodes, login) = (vec![Node::Unix(path.clone())], info.redis_settings().clone());
        Ok(Self { topology: Topology::Single, nodes, tls: false, login })
    }
}

fn node(text: &str, default_port: u16) -> Option<Node> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, default_port),
    };
    let is_plain = !host.is_empty() && !host.contains([':', ' ', '[', ']']);
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    Some(Node::Tcp(bracketed.or(is_plain.then_some(host))?.to_owned(), port))
}

fn login(credentials: &str, database: &str) -> Result<RedisConnectionInfo, &'static str> {
    let mut login = RedisConnectionInfo::default();
    if !database.is_empty() {
        let number: u32 = database.parse().map_err(|_| "may end only with a database's number")?;
        login = login.set_db(number.into());
    }
    // Credentials without a colon are the password, as they are for redis-cli.
    let (user, password) = credentials.split_once(':').unwrap_or(("", credentials));
    if !user.is_empty() {
        login = login.set_username(decode(user)?);
    }
    if !user.is_empty() || !password.is_empty() {
        login = login.set_password(decode(password)?);
    }
    Ok(login)
}

fn decode(text: &str) -> Result<String, &'static str> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map(Into::into).map_err(|_| "has a % that starts no character; write a plain % as %25")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(url: &str) -> String {
        let RedisUrl { topology, nodes, tls, login } = RedisUrl::parse(url).unwrap();
        let nodes = Vec::from_iter(nodes.iter().map(Node::to_string)).join(" ");
        let (user, password) = (login.username().unwrap_or("-"), login.password().unwrap_or("-"));
        format!("{topology:?} {nodes} {tls} {user} {password} {}", login.db())
    }

    #[test]
    fn every_form_is_read() {
        assert_eq!(read("redis://a"), "Single a:6379 false - - 0");
        assert_eq!(read("rediss://u:p%40@[::1]:7/2/"), "Single [::1]:7 true u p@ 2");
        assert_eq!(read("redis://:a/b#c?d@e:f@[::1]"), "Single [::1]:6379 false - a/b#c?d@e:f 0");
        assert_eq!(read("redis://word@a/"), "Single a:6379 false - word 0");
        assert_eq!(read("rediss+cluster://u:p@a, b:7/0"), "Cluster a:6379 b:7 true u p 0");
        assert_eq!(
            read("redis+sentinel://:p@a,b:7/main/3"),
            "Sentinel { service: \"main\" } a:26379 b:7 false - p 3"
        );
        assert_eq!(read("redis+unix:///r.sock?db=1&pass=p"), "Single /r.sock false - p 1");
    }

    #[test]
    fn a_wrong_one_is_refused_with_the_remedy() {
        for (url, remedy) in [
            ("redis://a,b", "redis+cluster://"),
            ("redis://user:hunter2", "HOST:PORT"),
            ("redis+cluster://a,,b", "HOST:PORT"),
            ("redis+cluster://a/1", "redis.prefix"),
            ("redis+sentinel://a,b/", "name"),
            ("redis://a/jobs", "number"),
            ("rediss://a/#insecure", "redis.ca_file"),
            ("redis://:%ff@a", "%25"),
        ] {
            assert!(RedisUrl::parse(url).unwrap_err().contains(remedy), "{url}");
        }
    }
}
