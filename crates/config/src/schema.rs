//! The JSON Schema of the configuration.

use std::sync::LazyLock;

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, transform_subschemas};
use serde_json::{Value, json};

use crate::root::RootSettings;

/// The schema as the types declare it, without references and with this crate's `x-` keywords.
pub(crate) static DERIVED: LazyLock<Value> = LazyLock::new(|| {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(remove_null)).into_generator();
    generator.into_root_schema_for::<RootSettings>().to_value()
});

/// The JSON Schema (draft 7) of the configuration file, in its standard spelling.
pub fn schema() -> Value {
    let mut schema = Schema::try_from(DERIVED.clone()).expect("a schema is an object");
    for_editors(&mut schema);
    schema.to_value()
}

/// schemars lets an `Option` be null, which TOML cannot write.
fn remove_null(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    // An optional enum with data is wrapped in `anyOf: [enum, null]`.
    if schema.get("anyOf").is_some_and(|any| any[1]["type"] == "null") {
        let inner = schema.remove("anyOf").map(|mut any| any[0].take());
        for (keyword, value) in inner.iter().filter_map(Value::as_object).flatten() {
            schema.entry(keyword).or_insert(value.clone());
        }
    }
    for keyword in ["type", "enum"] {
        if let Some(Value::Array(items)) = schema.get_mut(keyword) {
            items.retain(|item| !item.is_null() && item != "null");
        }
    }
    if let Some([only]) = schema.get("type").and_then(Value::as_array).map(Vec::as_slice) {
        schema.insert("type".to_owned(), only.clone());
    }
    schema.retain(|_, value| !value.is_null());
}

/// Adds what the deserializer does for every setting, and removes what only it needs.
fn for_editors(schema: &mut Schema) {
    // A setting that has a default may be left out.
    if let Some(settings) = schema.get("properties").cloned() {
        schema.insert("additionalProperties".to_owned(), false.into());
        if let Value::Array(names) = schema.ensure_object().entry("required").or_insert(json!([])) {
            names.retain(|name| name.as_str().is_some_and(|n| settings[n]["default"].is_null()));
        }
    }
    transform_subschemas(&mut for_editors, schema);
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some(Value::String(text)) = schema.get_mut("description") {
        // Paragraphs after the first are for programmers.
        let summary = text.split("\n\n").next().unwrap_or_default();
        *text = summary.trim_end_matches('.').replace('\n', " ").replace('`', "");
    }
    let kind = schema.get("type").cloned().unwrap_or_default();
    // A list may be written as text with commas, and a number or choice as `${NAME}`.
    if kind == "array" && !schema.contains_key("x-command") {
        schema["type"] = json!(["array", "string"]);
    }
    if kind == "integer" || kind == "number" || schema.contains_key("enum") {
        let limits = ["type", "enum", "minimum", "maximum"].map(|key| schema.remove_entry(key));
        let literal = Value::from_iter(limits.into_iter().flatten());
        schema
            .insert("anyOf".to_owned(), json!([literal, {"type": "string", "pattern": "\\$\\{"}]));
    }
    schema.retain(|keyword, value| match keyword.as_str() {
        "default" => *value != json!({}) && *value != json!([]),
        keyword => keyword != "format" && !keyword.starts_with("x-"),
    });
}
