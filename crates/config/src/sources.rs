//! Layers the file, the environment and the flags, and remembers which gave each value.

use std::path::Path;

use figment::value::{Dict, Map, Value};
use figment::{Figment, Metadata, Profile, Provider};

use crate::Error;
use crate::error::Place;
use crate::file::File;
use crate::names::loose;
use crate::shape::Shape;
use crate::spelling::{key_of_variable, normalize};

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

    /// Adds a variable named like `OFFRAMP_A__B`, and ignores any other. figment's own provider is
    /// not used, because it turns a password of digits into a number and drops malformed names.
    pub fn add_variable(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let Some(key) = name.strip_prefix("OFFRAMP_").filter(|_| name.contains("__")) else {
            return Ok(());
        };
        // Compose and Helm pass on an unset variable as an empty one.
        if value.trim().is_empty() {
            return Ok(());
        }
        let root = self.root();
        let (mut shape, mut existing) = (Shape::root(), Some(&root));
        let mut path = Vec::new();
        for part in key.split("__") {
            if loose(part).is_empty() {
                return Err(Error::new(format!(
                    "{name} has an empty part; write it like OFFRAMP_KAFKA__BROKERS"
                )));
            }
            let table = existing.and_then(Value::as_dict);
            let key = key_of_variable(shape, part, table);
            (shape, existing) = (shape.child(&key), table.and_then(|table| table.get(&key)));
            path.push(key);
        }
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        self.add(name, &path, value.into())
    }

    /// Overrides the setting at `path`. A table is merged with the one that is there.
    pub fn add(&mut self, origin: &str, path: &[&str], value: Value) -> Result<(), Error> {
        let nest = |value, key: &&str| Dict::from([((*key).to_owned(), value)]).into();
        let tree = path.iter().rev().fold(value, nest);
        let tree = normalize("", Shape::root(), tree).map_err(|(setting, problem)| {
            Place { origin: self.describe(origin, &setting), setting }.error(problem)
        })?;
        let layer = Layer { name: origin.to_owned(), values: tree.into_dict().unwrap_or_default() };
        self.figment = std::mem::take(&mut self.figment).merge(layer);
        Ok(())
    }

    /// The path of the file, if there is one.
    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref()?.path.as_deref()
    }

    pub fn root(&self) -> Value {
        self.figment.find_value("").unwrap_or_else(|_| Dict::new().into())
    }

    /// Where the value of `setting` came from.
    pub fn origin(&self, setting: &str, value: &Value) -> Option<String> {
        // figment credits a table to the last layer that changed any of its keys. If the file has
        // the table, its line there is more useful in an error.
        let in_file = value.as_dict().and(self.file.as_ref()).and_then(|file| file.locate(setting));
        in_file.or_else(|| self.describe(&self.figment.get_metadata(value.tag())?.name, setting))
    }

    fn describe(&self, layer: &str, setting: &str) -> Option<String> {
        if layer != FILE {
            return Some(layer.to_owned());
        }
        self.file.as_ref().map(|file| file.locate(setting).unwrap_or_else(|| file.name()))
    }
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
