//! Every setting with its kind, default and meaning. The reader, the JSON Schema and the test of
//! the manual all work from this table, so they cannot disagree.

use crate::names::loose;

pub(crate) struct Setting {
    pub name: &'static str,
    pub kind: Kind,
    pub absent: Absent,
    pub about: &'static str,
}

/// What it means to leave a setting out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Absent {
    /// Read as if this had been written.
    Is(&'static str),
    /// An error, which shows this example.
    Required(&'static str),
    /// Off, or derived from other settings.
    Optional,
}

pub(crate) enum Kind {
    Text,
    Choice(&'static [&'static str]),
    Integer(u64, u64),
    Fraction,
    Duration,
    Size,
    Rate,
    /// A list, or text with commas.
    List(&'static Kind),
    /// A program and its arguments.
    Command,
    /// Numbers, or numbers by topic.
    Partitions,
    /// A table whose keys the user chooses.
    Map(Keys, &'static Kind),
    Table(&'static [Setting]),
    /// A table whose `type` decides its other keys.
    Typed(&'static [(&'static str, &'static [Setting])]),
}

/// What the keys of a map are, which decides how they may be spelled.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keys {
    Queues,
    Properties,
    Headers,
    Values,
    Topics,
    Variables,
}

impl Kind {
    /// The fixed keys of a table; for a typed one, those of all types.
    pub fn settings(&self) -> Vec<&'static Setting> {
        match *self {
            Self::Table(settings) => settings.iter().collect(),
            Self::Typed(types) => types.iter().flat_map(|(_, settings)| *settings).collect(),
            _ => Vec::new(),
        }
    }

    pub fn setting(&self, key: &str) -> Option<&'static Setting> {
        let key = loose(key);
        self.settings().into_iter().find(|setting| loose(setting.name) == key)
    }

    /// The keys and values of a map.
    pub fn entries(&self) -> Option<(Keys, &'static Kind)> {
        match *self {
            Self::Map(keys, kind) => Some((keys, kind)),
            Self::Partitions => Some((Keys::Topics, &PARTITION_LIST)),
            _ => None,
        }
    }

    /// Every setting below this kind, by its dotted path.
    pub fn paths(&self) -> Vec<(String, &'static Setting)> {
        if let Self::Map(_, kind) = self {
            return kind.paths().into_iter().map(|(path, s)| (format!("NAME.{path}"), s)).collect();
        }
        let mut paths = Vec::new();
        for setting in self.settings() {
            paths.push((setting.name.to_owned(), setting));
            let below = setting.kind.paths().into_iter();
            paths.extend(below.map(|(path, s)| (format!("{}.{path}", setting.name), s)));
        }
        paths
    }
}

use Absent::{Is, Optional, Required};
use Kind::{
    Choice, Command, Duration, Fraction, Integer, List, Map, Partitions, Rate, Size, Table, Text,
    Typed,
};

const fn set(name: &'static str, kind: Kind, absent: Absent, about: &'static str) -> Setting {
    Setting { name, kind, absent, about }
}

pub(crate) const PARTITION: Kind = Integer(0, i32::MAX as u64);
pub(crate) const PARTITION_LIST: Kind = List(&PARTITION);
const REPLICAS: u64 = 10_000;

#[rustfmt::skip]
pub(crate) const ROOT: Kind = Table(&[
    set("kafka", Table(KAFKA), Optional, "The Kafka cluster"),
    set("redis", Table(REDIS), Optional, "The Redis that holds staged work"),
    set("nats", Table(NATS), Optional, "Where scale events go; without it none are published"),
    set("telemetry", Table(TELEMETRY), Optional, "Tracing"),
    set("console", Table(CONSOLE), Optional, "The dashboard and JSON API"),
    set("scaler", Typed(SCALERS), Optional, "Applies scale events; without it nothing is scaled from here"),
    set("queues", Map(Keys::Queues, &Table(QUEUE)), Optional, "The queues, by name"),
]);

#[rustfmt::skip]
const CA_FILE: Setting = set("ca_file", Text, Optional, "A PEM file with the private CA that signed the server's certificate");

#[rustfmt::skip]
const KAFKA: &[Setting] = &[
    set("brokers", List(&Text), Is("localhost:9092"), "Brokers to start from, as host:port"),
    set("properties", Map(Keys::Properties, &Text), Optional, "librdkafka properties, such as those for TLS and SASL"),
];

#[rustfmt::skip]
const REDIS: &[Setting] = &[
    set("url", Text, Is("redis://localhost:6379"), "Also rediss://, redis+sentinel://a,b/name and redis+cluster://a,b"),
    set("prefix", Text, Is("offramp"), "The start of every key"),
    set("deployment", Text, Optional, "A name that tells a lone worker whose queue this is, where the group's name does not"),
    CA_FILE,
    set("cert_file", Text, Optional, "A PEM file with the client's certificate, for a server that asks for one"),
    set("key_file", Text, Optional, "A PEM file with that certificate's key, not encrypted"),
    set("sentinel_user", Text, Optional, "The user for the sentinels, if not the one in the url"),
    set("sentinel_password", Text, Optional, "The password for the sentinels, if not the one in the url"),
];

#[rustfmt::skip]
const NATS: &[Setting] = &[
    set("url", Text, Required("\"nats://localhost:4222\""), "nats:// or tls://"),
    CA_FILE,
    set("credentials_file", Text, Optional, "A .creds file with a user's JWT and seed"),
];

#[rustfmt::skip]
const TELEMETRY: &[Setting] = &[
    set("otlp", Text, Optional, "The OTLP/gRPC collector, such as http://localhost:4317"),
    set("sample", Fraction, Is("0.01"), "The share traced of messages that carry no traceparent"),
];

#[rustfmt::skip]
const CONSOLE: &[Setting] = &[
    set("listen", Text, Is("127.0.0.1:8470"), "The address to serve on"),
    set("token", Text, Optional, "The bearer token; needed beyond loopback"),
    set("trace_url", Text, Optional, "Where the dashboard links a trace, with {trace_id} for its id"),
];

#[rustfmt::skip]
const SCALERS: &[(&str, &[Setting])] = &[
    ("process", &[]),
    ("command", &[
        set("command", Command, Required("[\"./scale\", \"{queue}\", \"{service}\", \"{desired}\"]"), "Run at each change, with {queue}, {service} and {desired} filled in"),
    ]),
];

#[rustfmt::skip]
const QUEUE: &[Setting] = &[
    set("topics", List(&Text), Required("[\"emails\"]"), "Topics to read; ^ starts a pattern"),
    set("partitions", Partitions, Optional, "Only these partitions: a list, or lists by topic"),
    set("group", Text, Optional, "The consumer group that holds the offsets; by default the queue's name"),
    set("ingest_group", Text, Optional, "The group in which ingestors share out partitions; by default <group>.ingest"),
    set("start", Choice(&["earliest", "latest", "committed"]), Is("earliest"), "Where a partition with no offset starts; committed refuses to"),
    set("delivery", Choice(&["at-least-once", "at-most-once", "exactly-once"]), Is("at-least-once"), "How often a message may take effect"),
    set("order", Choice(&["auto", "none", "key", "partition"]), Is("auto"), "Which messages run one after another"),
    set("concurrency", Integer(1, 100_000), Optional, "Calls at once per worker process; by default 32, or for exec and pipe the number of CPUs"),
    set("timeout", Duration, Is("5m"), "The longest that one call may take"),
    set("shutdown_timeout", Duration, Is("25s"), "How long calls may go on after SIGTERM"),
    set("lease", Duration, Is("15s"), "How long a silent process keeps its work or role"),
    set("settle", Duration, Optional, "How long a call whose end is unknown keeps its key; by default the lease"),
    set("delay", Duration, Is("0s"), "A wait before every message"),
    set("rate_limit", Rate, Optional, "Attempts started across all workers, such as 500/s"),
    set("max_staged", Size, Is("128MiB"), "Redis memory for messages that wait their turn"),
    set("max_parked", Size, Is("128MiB"), "Redis memory for messages that wait for a time, a retry or an operator"),
    set("handler", Typed(HANDLERS), Required("{ type = \"http\", url = \"http://localhost:8000/\" }"), "What is done with each message"),
    set("priority", Table(PRIORITY), Optional, "How messages get a priority; without it all are normal"),
    set("retry", Table(RETRY), Optional, "What follows a failure"),
    set("scale", Table(SCALE), Optional, "How many replicas the queue may ask for"),
];

#[rustfmt::skip]
const PRIORITY: &[Setting] = &[
    set("levels", List(&Text), Is("high, normal, low"), "At most 8 names, most urgent first"),
    set("default", Text, Is("normal"), "The level of a message that no rule matches"),
    set("header", Text, Is("priority"), "The header that names the level; \"\" for none"),
    set("field", Text, Optional, "A JSON pointer to the field that names the level"),
    set("values", Map(Keys::Values, &Text), Optional, "Levels for header or field values that are not level names"),
    set("topics", Map(Keys::Topics, &Text), Optional, "Levels by topic"),
    set("weights", List(&Integer(1, 1_000_000)), Optional, "A share for each level, instead of strict priority"),
];

#[rustfmt::skip]
const RETRY: &[Setting] = &[
    set("max_attempts", Integer(0, u32::MAX as u64), Is("25"), "Attempts before giving up; 0 retries until success"),
    set("backoff", Duration, Is("1s"), "The wait after the first failure; it doubles, with jitter"),
    set("max_backoff", Duration, Is("10m"), "The longest wait between attempts"),
    set("max_retry_after", Duration, Is("24h"), "The longest wait that a handler may ask for"),
    set("on_failure", Choice(&["dead-letter", "hold"]), Optional, "What giving up means; by default dead-letter, or hold under key or partition order"),
    set("dead_letter", Text, Optional, "The dead-letter topic; by default <group>.dead"),
];

#[rustfmt::skip]
const SCALE: &[Setting] = &[
    set("min", Integer(0, REPLICAS), Is("1"), "The fewest workers; may be 0"),
    set("max", Integer(1, REPLICAS), Is("10"), "The most workers"),
    set("drain_within", Duration, Is("1m"), "How soon a backlog should be gone"),
    set("cooldown", Duration, Is("2m"), "The wait before scaling down"),
    set("ingestors", Table(&[
        set("min", Integer(0, REPLICAS), Is("1"), "The fewest ingestors"),
        set("max", Integer(1, REPLICAS), Is("4"), "The most ingestors"),
    ]), Optional, "Bounds for ingestors"),
];

#[rustfmt::skip]
const PROGRAM: Setting = set("command", Command, Required("[\"./handle\", \"--verbose\"]"), "The program and its arguments; no shell is used");

#[rustfmt::skip]
const HANDLER_CA_FILE: Setting = set("ca_file", Text, Optional, "A PEM file with the server's own certificate, or the private CA that signed it");

#[rustfmt::skip]
const ENV: Setting = set("env", Map(Keys::Variables, &Text), Optional, "Variables to set for the program, such as one that Offramp keeps from it");

#[rustfmt::skip]
const HANDLERS: &[(&str, &[Setting])] = &[
    ("http", &[
        set("url", Text, Required("\"http://localhost:8000/\""), "Where each message is POSTed"),
        set("headers", Map(Keys::Headers, &Text), Optional, "Headers for every request"),
        set("content_type", Text, Is("application/json"), "The Content-Type of requests"),
        set("batch", Integer(1, 10_000), Is("1"), "The most messages in one request"),
        HANDLER_CA_FILE,
    ]),
    ("exec", &[PROGRAM, ENV]),
    ("pipe", &[PROGRAM, ENV]),
    ("postgres", &[
        set("url", Text, Required("\"postgres://user@localhost/db\""), "The database"),
        set("statement", Text, Required("\"INSERT INTO events VALUES ($1)\""), "Run for each message"),
        set("params", List(&Text), Optional, "For $1, $2 and so on: id, topic, partition, offset, key, value or a JSON pointer"),
        set("min_rows", Integer(0, u32::MAX as u64), Is("0"), "Fewer affected rows are a failure"),
        set("receipts_table", Text, Is("offramp_receipts"), "Where exactly-once keeps its receipts"),
        HANDLER_CA_FILE,
    ]),
    ("noop", &[
        set("latency", Duration, Is("0s"), "How long each message takes"),
        set("fail_every", Integer(0, i64::MAX as u64), Is("0"), "Offsets divisible by this always fail; 0 for none"),
    ]),
    ("rust", &[]),
];
