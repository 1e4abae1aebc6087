//! The JSON Schema of the configuration, for editors.

use serde_json::{Map, Value, json};

use crate::names::QUEUE_NAME_LIMIT;
use crate::spec::{Absent, Keys, Kind, PARTITION_LIST, ROOT, Setting};

/// The JSON Schema (draft 7) of the configuration file, in its standard spelling.
pub fn schema() -> Value {
    let mut schema = of_kind(&ROOT);
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("Offramp configuration");
    schema
}

fn of_kind(kind: &Kind) -> Value {
    let or_variable = |schema| json!({"anyOf": [schema, {"type": "string", "pattern": "\\$\\{"}]});
    match *kind {
        Kind::Text | Kind::Duration | Kind::Rate => json!({"type": "string"}),
        Kind::Size => json!({"type": ["string", "integer"]}),
        Kind::Choice(choices) => or_variable(json!({"enum": choices})),
        Kind::Integer(min, max) => {
            or_variable(json!({"type": "integer", "minimum": min, "maximum": max}))
        }
        Kind::Fraction => or_variable(json!({"type": "number", "minimum": 0, "maximum": 1})),
        Kind::List(item) => json!({"type": ["array", "string"], "items": of_kind(item)}),
        Kind::Command => json!({"type": "array", "items": {"type": "string"}, "minItems": 1}),
        Kind::Partitions => {
            let list = of_kind(&PARTITION_LIST);
            json!({"anyOf": [list, {"type": "object", "additionalProperties": list}]})
        }
        // Unquoted, a dotted property is a nest of tables.
        Kind::Map(Keys::Properties, _) => json!({
            "type": "object",
            "additionalProperties": {"type": ["string", "number", "boolean", "object"]},
        }),
        Kind::Map(Keys::Queues, value) => json!({
            "type": "object",
            "propertyNames": {"pattern": "^[a-z0-9_-]+$", "maxLength": QUEUE_NAME_LIMIT},
            "additionalProperties": of_kind(value),
        }),
        Kind::Map(_, value) => json!({"type": "object", "additionalProperties": of_kind(value)}),
        Kind::Table(settings) => of_table(None, settings),
        Kind::Typed(types) => {
            let tables = types.iter().map(|(name, settings)| of_table(Some(name), settings));
            json!({"oneOf": tables.collect::<Vec<_>>()})
        }
    }
}

fn of_table(type_name: Option<&str>, settings: &[Setting]) -> Value {
    let mut properties = Map::new();
    let mut required = Vec::new();
    if let Some(name) = type_name {
        properties.insert("type".to_owned(), json!({"const": name}));
        required.push("type");
    }
    for setting in settings {
        let mut schema = of_kind(&setting.kind);
        schema["description"] = json!(setting.about);
        match (setting.absent, &setting.kind) {
            (Absent::Is(text), Kind::Integer(..) | Kind::Fraction) => {
                schema["default"] = text.parse().expect("a numeric default is JSON");
            }
            (Absent::Is(text), Kind::List(_)) => schema["default"] = text.split(", ").collect(),
            (Absent::Is(text), _) => schema["default"] = json!(text),
            (Absent::Required(_), _) => required.push(setting.name),
            (Absent::Optional, _) => {}
        }
        properties.insert(setting.name.to_owned(), schema);
    }
    json!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}
