//! Which environment variables hold Offramp's own secrets, and are therefore kept from handlers.

use std::collections::BTreeSet;

use figment::value::Value;

use crate::names::loose;
use crate::sources::parse_inline;
use crate::variables::references;

/// The settings that may hold a secret, as [`loose`] spells them, with `*` for any queue. All that
/// lies below one of them counts too.
const SECRET_SETTINGS: [&[&str]; 11] = [
    &["kafka", "properties"],
    &["redis", "url"],
    &["redis", "sentinelpassword"],
    &["nats", "url"],
    &["telemetry", "otlp"],
    &["console", "token"],
    &["scaler", "command"],
    &["queues", "*", "handler", "url"],
    &["queues", "*", "handler", "headers"],
    &["queues", "*", "handler", "env"],
    &["queues", "*", "handler", "command"],
];

/// Collects from each layer as it is written, so a value counts even if another replaces it.
#[derive(Debug, Default)]
pub(crate) struct SecretVariables(pub BTreeSet<String>);

impl SecretVariables {
    /// Notes the variables that the secret settings within `value` refer to, and says whether there
    /// is any such setting.
    pub fn search(&mut self, path: &[String], value: &Value) -> bool {
        let inline = value.as_str().and_then(parse_inline);
        match inline.as_ref().unwrap_or(value) {
            Value::Dict(_, table) => table.iter().fold(false, |found, (key, value)| {
                self.search(&[path, &[loose(key)]].concat(), value) | found
            }),
            Value::Array(_, items) => {
                items.iter().fold(false, |found, item| self.search(path, item) | found)
            }
            _ if !is_secret(path) => false,
            value => {
                // What a handler's command or `env` refers to is the user's own variable.
                let is_the_users = path.get(3).is_some_and(|key| key == "command" || key == "env");
                self.0.extend(
                    value
                        .as_str()
                        .filter(|_| !is_the_users)
                        .iter()
                        .flat_map(|text| references(text)),
                );
                true
            }
        }
    }
}

fn is_secret(path: &[String]) -> bool {
    SECRET_SETTINGS.iter().any(|setting| {
        path.len() >= setting.len()
            && setting.iter().zip(path).all(|(wanted, key)| *wanted == "*" || wanted == key)
    })
}
