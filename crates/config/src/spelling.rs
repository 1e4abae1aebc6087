//! Gives keys their standard spelling, so that one source can override a setting that another
//! spells differently.

use figment::providers::{Format, Toml};
use figment::value::{Dict, Value};

use crate::names::loose;
use crate::shape::{Keys, Shape};

pub(crate) const NOT_UTF8: &str = "holds bytes that are not UTF-8; save it as UTF-8";

/// Respells every key within `value`. An error is the dotted name of a setting and its problem.
pub(crate) fn normalize(
    setting: &str,
    shape: Shape,
    value: Value,
) -> Result<Value, (String, &'static str)> {
    if !shape.is_table() {
        return Ok(value);
    }
    let value = value.as_str().and_then(parse_inline).unwrap_or(value);
    let Value::Dict(_, table) = value else { return Ok(value) };
    let keys = shape.entries().map(|(keys, _)| keys);
    let table = match keys {
        Some(Keys::Properties | Keys::Topics | Keys::Values) => join_dotted_keys(table),
        _ => table.into_iter().collect(),
    };
    let mut normalized = Dict::new();
    for (key, value) in table {
        let key = match keys {
            Some(Keys::Queues | Keys::Topics | Keys::Variables | Keys::Fields) => {
                key.trim().to_owned()
            }
            Some(Keys::Tenants) => key,
            _ => shape.standard_key(&key).unwrap_or(key.trim()).to_lowercase(),
        };
        let setting = join(setting, &key);
        if key.contains(char::REPLACEMENT_CHARACTER) {
            return Err((setting, NOT_UTF8));
        }
        let value = normalize(&setting, shape.child(&key), value)?;
        if normalized.insert(key, value).is_some() {
            return Err((setting, "is set twice, in different spellings; keep one"));
        }
    }
    Ok(normalized.into())
}

/// The key that one part of a variable's name stands for. Such a name can hold neither '-' nor '.'
/// and is usually in capitals, so a similar key that the map already has is preferred.
pub(crate) fn key_of_variable(shape: Shape, part: &str, existing: Option<&Dict>) -> String {
    let lower = part.to_lowercase();
    let Some((keys, _)) = shape.entries() else {
        return shape.standard_key(part).map_or(lower, str::to_owned);
    };
    let known = || existing.into_iter().flat_map(Dict::keys);
    let exact = known().find(|key| matches!(keys, Keys::Tenants) && *key == part);
    let same = exact.or_else(|| known().find(|key| **key == lower));
    match (same.or_else(|| known().find(|key| loose(key) == loose(part))), keys) {
        (Some(key), _) => key.clone(),
        (None, Keys::Properties) if lower != "log_level" => lower.replace('_', "."),
        (None, Keys::Headers) => lower.replace('_', "-"),
        (None, Keys::Variables | Keys::Tenants) => part.to_owned(),
        (None, _) => lower,
    }
}

pub(crate) fn join(table: &str, key: &str) -> String {
    if table.is_empty() { key.to_owned() } else { format!("{table}.{key}") }
}

/// A TOML list or table inside a string, which is how a variable holds one.
pub(crate) fn parse_inline(text: &str) -> Option<Value> {
    let text = Some(text.trim()).filter(|text| text.starts_with(['[', '{']))?;
    Toml::from_str::<Dict>(&format!("value = {text}")).ok()?.remove("value")
}

/// TOML reads an unquoted `sasl.username` as a table inside a table.
fn join_dotted_keys(table: Dict) -> Vec<(String, Value)> {
    let mut flat = Vec::new();
    for (key, value) in table {
        match value {
            Value::Dict(_, inner) => flat.extend(
                join_dotted_keys(inner).into_iter().map(|(rest, value)| (join(&key, &rest), value)),
            ),
            value => flat.push((key, value)),
        }
    }
    flat
}
