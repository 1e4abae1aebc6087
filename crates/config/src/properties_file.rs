//! Reads `kafka.properties_file` by the rules of Java's `.properties` files. What its properties
//! mean is for the `kafka` crate to say.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::PathBuf;

use java_properties::{LineContent, PropertiesIter};
use serde::{Deserialize, Deserializer};

use crate::Error;
use crate::values::file_path;

const SIZE_LIMIT_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct PropertiesFile {
    pub path: PathBuf,
    /// A worker needs no such file, so an error waits until the properties are used.
    properties: Result<BTreeMap<String, FileProperty>, String>,
}

#[derive(Clone)]
pub struct FileProperty {
    /// It may be a secret.
    pub value: String,
    pub line: usize,
}

impl PropertiesFile {
    /// By their names in lower case. Of two with one name the later counts, as in Java.
    pub fn properties(&self) -> Result<&BTreeMap<String, FileProperty>, Error> {
        self.properties.as_ref().map_err(|problem| self.error(problem))
    }

    pub fn error(&self, problem: impl fmt::Display) -> Error {
        Error::new(format!("kafka.properties_file: {} {problem}", self.path.display()))
    }
}

impl<'de> Deserialize<'de> for PropertiesFile {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let path = file_path(from)?.expect("it is written");
        let mut bytes = Vec::new();
        let file = std::fs::File::open(&path);
        let properties =
            match file.and_then(|of| of.take(SIZE_LIMIT_BYTES + 1).read_to_end(&mut bytes)) {
                Ok(size) if size as u64 > SIZE_LIMIT_BYTES => {
                    Err("is larger than 1 MiB; is it the right file?".to_owned())
                }
                Ok(_) => parse(&bytes),
                Err(error) => Err(format!("cannot be read: {error}")),
            };
        Ok(Self { path, properties })
    }
}

impl fmt::Debug for PropertiesFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

fn parse(bytes: &[u8]) -> Result<BTreeMap<String, FileProperty>, String> {
    let text = offramp_core::text::decode(bytes)
        .map_err(|error| format!("is not text: {error}; save it as UTF-8"))?;
    let mut properties = BTreeMap::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        // The parser's own report may quote the line.
        let line = line.map_err(|error| {
            let line = error.line_number().unwrap_or_default();
            format!("has a broken escape in line {line}; write each backslash twice")
        })?;
        if let LineContent::KVPair(name, value) = line.content() {
            let property =
                FileProperty { value: value.trim().to_owned(), line: line.line_number() };
            properties.insert(name.to_lowercase(), property);
        }
    }
    Ok(properties)
}
