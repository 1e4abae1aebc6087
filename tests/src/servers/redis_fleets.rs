//! Several private Redis servers: a primary under sentinels, or a cluster.

use std::collections::HashMap;

use crate::{Certificates, Redis, free_port, wait};

/// The name by which the sentinels know the primary.
const SERVICE: &str = "main";

/// A primary, a replica and three sentinels. They fail over only when told to.
pub struct RedisSentinels {
    pub nodes: [Redis; 2],
    pub sentinels: [Redis; 3],
}

impl RedisSentinels {
    #[expect(clippy::new_without_default, reason = "it starts servers")]
    pub fn new() -> Self {
        Self::start(None)
    }

    pub fn with_tls(certificates: &Certificates) -> Self {
        Self::start(Some(certificates))
    }

    fn start(tls: Option<&Certificates>) -> Self {
        let node =
            |arguments: &[&str]| Redis::in_fleet("repl-diskless-sync-delay 0\n", arguments, tls);
        let primary = node(&[]);
        let port = primary.announced_port().to_string();
        let replica = node(&["--replicaof", "127.0.0.1", &port]);
        await_replication(&replica);
        let file = format!("sentinel monitor {SERVICE} 127.0.0.1 {port} 2\n");
        let sentinels = [(); 3].map(|()| Redis::in_fleet(&file, &["--sentinel"], tls));
        for sentinel in &sentinels {
            wait::until("the sentinels to meet", || about(sentinel)["num-other-sentinels"] == "2");
        }
        Self { nodes: [primary, replica], sentinels }
    }

    /// `HOST:PORT,HOST:PORT,HOST:PORT/NAME`
    pub fn address(&self) -> String {
        format!("{}/{SERVICE}", addresses(&self.sentinels))
    }

    /// Has the last sentinel promote the replica, and waits until it has.
    pub fn fail_over(&self, to: &Redis) {
        // It refuses until it has seen a replica that is fit.
        wait::until("a failover", || {
            self.sentinels[2].try_query::<()>(&["SENTINEL", "FAILOVER", SERVICE]).is_ok()
        });
        let port = to.announced_port().to_string();
        wait::until("the promotion", || about(&self.sentinels[2])["port"] == port);
    }
}

fn about(sentinel: &Redis) -> HashMap<String, String> {
    sentinel.query(&["SENTINEL", "MASTER", SERVICE])
}

fn await_replication(replica: &Redis) {
    wait::until("the replica to catch up", || replica.info::<String>("master_link_status") == "up");
}

fn addresses(nodes: &[Redis]) -> String {
    Vec::from_iter(nodes.iter().map(|node| format!("127.0.0.1:{}", node.announced_port())))
        .join(",")
}

/// Two primaries, of which the first starts with every slot, and a replica of the second.
pub struct RedisCluster {
    pub nodes: [Redis; 3],
}

impl RedisCluster {
    #[expect(clippy::new_without_default, reason = "it starts servers")]
    pub fn new() -> Self {
        Self::start(None)
    }

    pub fn with_tls(certificates: &Certificates) -> Self {
        Self::start(Some(certificates))
    }

    fn start(tls: Option<&Certificates>) -> Self {
        let buses = [(); 3].map(|()| free_port().to_string());
        let nodes = buses.each_ref().map(|bus| {
            let file =
                format!("cluster-enabled yes\ncluster-port {bus}\nrepl-diskless-sync-delay 0\n");
            Redis::in_fleet(&file, &[], tls)
        });
        nodes[0].query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
        for (node, bus) in nodes.iter().zip(&buses).skip(1) {
            let port = node.announced_port().to_string();
            for other in nodes.iter().filter(|other| other.port() != node.port()) {
                other.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, bus]);
            }
        }
        for node in &nodes {
            wait::until("the cluster to form", || {
                let known: String = node.query(&["CLUSTER", "NODES"]);
                node.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
                    && nodes.iter().all(|other| known.contains(&id(other)))
            });
        }
        nodes[2].query::<()>(&["CLUSTER", "REPLICATE", &id(&nodes[1])]);
        await_replication(&nodes[2]);
        Self { nodes }
    }

    /// `HOST:PORT,HOST:PORT,HOST:PORT`
    pub fn address(&self) -> String {
        addresses(&self.nodes)
    }

    /// Moves a key's slot from the first node to the second, as `redis-cli --cluster` does, and
    /// calls `midway` while each has some of its keys.
    pub fn migrate(&self, key: &str, midway: impl FnOnce()) {
        let [from, to, _] = &self.nodes;
        let slot = from.query::<u16>(&["CLUSTER", "KEYSLOT", key]).to_string();
        to.query::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(from)]);
        from.query::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(to)]);
        let move_some = || {
            let keys: Vec<String> = from.query(&["CLUSTER", "GETKEYSINSLOT", &slot, "5"]);
            for key in &keys {
                from.query::<()>(&[
                    "MIGRATE",
                    "127.0.0.1",
                    &to.announced_port().to_string(),
                    key,
                    "0",
                    "60000",
                ]);
            }
            !keys.is_empty()
        };
        assert!(move_some(), "the slot is empty");
        midway();
        while move_some() {}
        to.query::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &id(to)]);
        from.query::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &id(to)]);
    }
}

fn id(node: &Redis) -> String {
    node.query(&["CLUSTER", "MYID"])
}
