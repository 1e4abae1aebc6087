//! Layers the file, the environment and the flags, and remembers which gave each value.

use figment::providers::{Format, Toml};
use figment::value::{Dict, Map, Value};
use figment::{Figment, Metadata, Profile, Provider};

use crate::Error;
use crate::error::Place;
use crate::file::File;
use crate::names::loose;
use crate::spec::{Keys, Kind, ROOT};

/// The name of the file's layer; the others are named after their variable or flag.
const FILE: &str = "";

pub(crate) struct Sources {
    figment: Figment,
    pub file: Option<File>,
}

impl Sources {
    pub fn new(file: Option<File>) -> Result<Self, Error> {
        let values = file.as_ref().map(|file| file.values.clone()).unwrap_or_default();
        let mut sources = Self { figment: Figment::new(), file };
        sources.add(FILE, &[], values.into())?;
        Ok(sources)
    }

    /// Adds `OFFRAMP_A__B`; any other variable is no setting. figment's own provider is not used:
    /// it guesses types, so that a password of digits fails, and drops malformed names silently.
    pub fn add_variable(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let Some(key) = name.strip_prefix("OFFRAMP_").filter(|_| name.contains("__")) else {
            return Ok(());
        };
        // Compose and Helm pass on an unset variable as an empty one.
        if value.trim().is_empty() {
            return Ok(());
        }
        let root = self.root();
        let (mut kind, mut existing) = (Some(&ROOT), Some(&root));
        let mut path = Vec::new();
        for part in key.split("__") {
            if loose(part).is_empty() {
                return Err(Error::new(format!(
                    "{name} has an empty part; write it like OFFRAMP_KAFKA__BROKERS"
                )));
            }
            let siblings = existing.and_then(Value::as_dict);
            let key = match kind.and_then(Kind::entries) {
                Some((keys, value)) => {
                    kind = Some(value);
                    map_key_of_variable(keys, part, siblings)
                }
                None => {
                    kind = kind.and_then(|kind| kind.setting(part)).map(|setting| &setting.kind);
                    part.to_lowercase()
                }
            };
            existing = siblings.and_then(|siblings| siblings.get(&key));
            path.push(key);
        }
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        self.add(name, &path, value.into())
    }

    /// Lays `value` over whatever `path` held.
    pub fn add(&mut self, origin: &str, path: &[&str], value: Value) -> Result<(), Error> {
        let nest = |value, key: &&str| Dict::from([((*key).to_owned(), value)]).into();
        let tree = self.tidy(origin, "", &ROOT, path.iter().rev().fold(value, nest))?;
        let layer = Layer { name: origin.to_owned(), values: tree.into_dict().unwrap_or_default() };
        self.figment = std::mem::take(&mut self.figment).merge(layer);
        Ok(())
    }

    pub fn root(&self) -> Value {
        self.figment.find_value("").unwrap_or_else(|_| Dict::new().into())
    }

    /// Where the value of `setting` came from.
    pub fn origin(&self, setting: &str, value: &Value) -> Option<String> {
        // A table bears the tag of the last layer that touched it, but its home is the file.
        let home = value.as_dict().and(self.file.as_ref()).and_then(|file| file.locate(setting));
        home.or_else(|| self.describe(&self.figment.get_metadata(value.tag())?.name, setting))
    }

    fn describe(&self, layer: &str, setting: &str) -> Option<String> {
        if layer != FILE {
            return Some(layer.to_owned());
        }
        self.file.as_ref().map(|file| file.locate(setting).unwrap_or_else(|| file.name()))
    }

    /// Gives keys their standard spelling, so that layers which spell one differently still meet.
    fn tidy(&self, layer: &str, setting: &str, kind: &Kind, value: Value) -> Result<Value, Error> {
        let error = |setting: &str, problem: &str| {
            Place { setting: setting.to_owned(), origin: self.describe(layer, setting) }
                .error(problem)
        };
        let entries = kind.entries();
        if entries.is_none() && !matches!(kind, Kind::Table(_) | Kind::Typed(_)) {
            return Ok(value);
        }
        let value = value.as_str().and_then(parse_inline).unwrap_or(value);
        let Value::Dict(_, table) = value else { return Ok(value) };
        let table = match entries {
            Some((Keys::Properties | Keys::Topics | Keys::Values, _)) => join_dotted_keys(table),
            _ => table.into_iter().collect(),
        };
        let mut tidy = Dict::new();
        for (key, value) in table {
            let key = key.trim();
            let (key, kind) = match (entries, kind.setting(key)) {
                (Some((Keys::Queues | Keys::Topics | Keys::Variables, kind)), _) => {
                    (key.to_owned(), kind)
                }
                (Some((_, kind)), _) => (key.to_lowercase(), kind),
                (None, Some(known)) => (known.name.to_owned(), &known.kind),
                (None, None) => (key.to_lowercase(), &Kind::Text),
            };
            let setting = join(setting, &key);
            if key.contains(char::REPLACEMENT_CHARACTER) {
                return Err(error(&setting, NOT_UTF8));
            }
            let value = self.tidy(layer, &setting, kind, value)?;
            if tidy.insert(key, value).is_some() {
                return Err(error(&setting, "is set twice, in different spellings; keep one"));
            }
        }
        Ok(tidy.into())
    }
}

pub(crate) const NOT_UTF8: &str = "holds bytes that are not UTF-8; save it as UTF-8";

pub(crate) fn join(table: &str, key: &str) -> String {
    if table.is_empty() { key.to_owned() } else { format!("{table}.{key}") }
}

/// A TOML list or table inside a string, which is how a variable holds one.
pub(crate) fn parse_inline(text: &str) -> Option<Value> {
    let text = Some(text.trim()).filter(|text| text.starts_with(['[', '{']))?;
    Toml::from_str::<Dict>(&format!("value = {text}")).ok()?.remove("value")
}

/// A variable's name can hold neither '-' nor '.', and is in capitals by custom.
fn map_key_of_variable(keys: Keys, part: &str, siblings: Option<&Dict>) -> String {
    let lower = part.to_lowercase();
    let known = || siblings.into_iter().flat_map(Dict::keys);
    let same = known().find(|key| **key == lower);
    match (same.or_else(|| known().find(|key| loose(key) == loose(part))), keys) {
        (Some(key), _) => key.clone(),
        (None, Keys::Properties) if lower != "log_level" => lower.replace('_', "."),
        (None, Keys::Headers) => lower.replace('_', "-"),
        (None, Keys::Variables) => part.to_owned(),
        (None, _) => lower,
    }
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

struct Layer {
    name: String,
    values: Dict,
}

impl Provider for Layer {
    fn metadata(&self) -> Metadata {
        Metadata::named(self.name.clone())
    }

    fn data(&self) -> Result<Map<Profile, Dict>, figment::Error> {
        Ok(Profile::Default.collect(self.values.clone()))
    }
}
