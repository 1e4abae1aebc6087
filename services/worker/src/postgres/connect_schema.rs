//! Reads the schema that Kafka Connect's JSON converter writes beside a record's data, as in
//! `{"schema": …, "payload": …}`. Debezium's records have it unless `schemas.enable` is off.

use std::cell::OnceCell;

use offramp_fields::{Field, Part};
use offramp_protocol::Record;
use serde_json::Value;

/// The schemas of one record's key and value. Each is parsed when it is first needed.
#[derive(Default)]
pub(super) struct Schemas([OnceCell<Option<Value>>; 2]);

/// The schema of one value.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a>(&'a Value);

/// What a value stands for, where JSON itself cannot say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    /// A string that is just text.
    Text,
    /// A string that holds JSON.
    Json,
    /// A string that holds bytes in Base64.
    Bytes,
    /// The same, where the bytes are an integer that is to be divided by ten to this power.
    Decimal(i16),
    /// An object with those two as its `value` and its `scale`.
    DecimalWithScale,
    /// A number of days since 1970.
    Days,
    /// A number of units since 1970 in UTC, each of this many nanoseconds.
    Instant(i128),
    /// The same since midnight, or as a length of time.
    Span(i128),
}

impl Schemas {
    pub fn of(&self, field: &Field, record: &Record<'_>) -> Option<Schema<'_>> {
        let Field::Json(part, pointer) = field else { return None };
        let mut steps = pointer.steps();
        steps.next().filter(|first| *first == "payload")?;
        let schema = self.0[usize::from(*part == Part::Key)].get_or_init(|| {
            let field = if *part == Part::Key { "key:/schema" } else { "/schema" };
            let json = field.parse::<Field>().ok()?.find(record, "").ok()??.into_json()?;
            serde_json::from_str(&json).ok()
        });
        steps.try_fold(Schema(schema.as_ref()?), Schema::child)
    }
}

impl Schema<'_> {
    pub fn child(self, name: &str) -> Option<Self> {
        match self.0["type"].as_str()? {
            "struct" => self.0["fields"].as_array()?.iter().find(|of| of["field"] == name),
            "array" => self.0.get("items"),
            "map" => self.0.get("values"),
            _ => None,
        }
        .map(Self)
    }

    pub fn meaning(self) -> Option<Meaning> {
        let name = self.0["name"].as_str().unwrap_or_default();
        let prefixes = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
        let name = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix));
        Some(match (name, self.0["type"].as_str()?) {
            (Some("Json"), _) => Meaning::Json,
            (Some("Decimal"), _) => {
                Meaning::Decimal(self.0["parameters"]["scale"].as_str()?.parse().ok()?)
            }
            (Some("VariableScaleDecimal"), _) => Meaning::DecimalWithScale,
            (Some("Date"), _) => Meaning::Days,
            (Some("Timestamp"), _) => Meaning::Instant(1_000_000),
            (Some("MicroTimestamp"), _) => Meaning::Instant(1_000),
            (Some("NanoTimestamp"), _) => Meaning::Instant(1),
            (Some("Time"), _) => Meaning::Span(1_000_000),
            (Some("MicroTime" | "MicroDuration"), _) => Meaning::Span(1_000),
            (Some("NanoTime" | "NanoDuration"), _) => Meaning::Span(1),
            (_, "bytes") => Meaning::Bytes,
            (_, "string") => Meaning::Text,
            _ => return None,
        })
    }
}
