//! Reads typed values out of the layered settings. Every error names its setting and origin.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use figment::value::{Num, Value};

use crate::error::Place;
use crate::names::{loose, suggest};
use crate::secret::{Check, Show};
use crate::sources::{NOT_UTF8, Sources, join, parse_inline};
use crate::spec::{Absent, Kind, PARTITION, ROOT, Setting};
use crate::variables::expand;
use crate::{Error, Secret, format_duration, units};

/// One setting, whether it was written or not.
#[derive(Clone)]
pub(crate) struct Node<'a> {
    sources: &'a Sources,
    place: Place,
    kind: &'static Kind,
    absent: Absent,
    value: Option<Value>,
}

/// A table that holds no unknown key.
pub(crate) struct Table<'a> {
    node: Node<'a>,
    settings: &'static [Setting],
}

impl<'a> Table<'a> {
    pub fn root(sources: &'a Sources) -> Result<Self, Error> {
        let place = Place { setting: String::new(), origin: None };
        let value = Some(sources.root());
        Node { sources, place, kind: &ROOT, absent: Absent::Optional, value }.table()
    }

    pub fn get(&self, name: &str) -> Node<'a> {
        let setting = self.settings.iter().find(|setting| setting.name == name);
        let setting = setting.unwrap_or_else(|| panic!("{name} is missing from the spec"));
        self.node.child(name, &setting.kind, setting.absent)
    }
}

impl<'a> Node<'a> {
    pub fn is_set(&self) -> bool {
        self.value.is_some()
    }

    pub fn is_table(&self) -> bool {
        matches!(self.value, Some(Value::Dict(..)))
    }

    pub fn error(&self, problem: impl Display) -> Error {
        self.place.error(problem)
    }

    /// `None` if the setting was not written.
    pub fn optional<T>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.is_set().then(|| read(self)).transpose()
    }

    pub fn table(&self) -> Result<Table<'a>, Error> {
        let Kind::Table(settings) = *self.kind else { panic!("not a table in the spec") };
        self.with_settings(settings, None)
    }

    /// A table and its `type`.
    pub fn typed(&self) -> Result<(&'static str, Table<'a>), Error> {
        let Kind::Typed(types) = *self.kind else { panic!("not a typed table in the spec") };
        let names: Vec<&'static str> = types.iter().map(|(name, _)| *name).collect();
        let keys = self.keys()?;
        let node = self.child("type", &Kind::Text, Absent::Optional);
        if !node.is_set() {
            let typo = keys.iter().find(|key| strsim::damerau_levenshtein(key, "type") <= 1);
            return Err(match typo {
                Some(key) => self.unknown(key, "did you mean \"type\"?"),
                None => node.error(format!("is missing; set it to one of: {}", names.join(", "))),
            });
        }
        let (name, settings) = types[node.one_of(&names)?];
        Ok((name, self.with_settings(settings, Some(name))?))
    }

    /// The entries of a map.
    pub fn entries(&self) -> Result<Vec<(String, Self)>, Error> {
        let (_, kind) = self.kind.entries().expect("a map in the spec");
        let entry = |key: &String| (key.clone(), self.child(key, kind, Absent::Optional));
        Ok(self.keys()?.into_iter().map(entry).collect())
    }

    /// The items of a list, which may also be written as text with commas.
    pub fn list(&self) -> Result<Vec<Self>, Error> {
        let kind = match self.kind {
            Kind::List(item) => *item,
            Kind::Partitions => &PARTITION,
            _ => &Kind::Text,
        };
        let items = match &self.value {
            Some(Value::Array(_, items)) => items.clone(),
            Some(Value::Dict(..)) => return Err(self.error("must be a list, not a table")),
            None if self.absent == Absent::Optional => Vec::new(),
            _ => self.split(&self.raw()?)?,
        };
        let item = |value| Self { kind, value: Some(value), place: self.place.clone(), ..*self };
        Ok(items.into_iter().map(item).collect())
    }

    /// Expanded and trimmed; may be empty.
    pub fn text_or_empty(&self) -> Result<String, Error> {
        Ok(expand(&self.raw()?).map_err(|problem| self.error(problem))?.trim().to_owned())
    }

    pub fn text(&self) -> Result<String, Error> {
        let text = Some(self.text_or_empty()?).filter(|text| !text.is_empty());
        text.ok_or_else(|| self.error("is empty; give it a value or leave it out"))
    }

    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Error> {
        parse(&self.text()?).map_err(|problem| self.error(problem))
    }

    pub fn secret(&self, show: Show, check: Check) -> Result<Secret, Error> {
        self.secret_from(self.raw()?, show, check)
    }

    pub fn secret_from(&self, text: String, show: Show, check: Check) -> Result<Secret, Error> {
        Secret::new(text, self.place.clone(), show, check)
    }

    /// A program and its arguments. Arguments are never printed: tokens are often among them.
    pub fn command(&self) -> Result<Vec<Secret>, Error> {
        let words = self.list()?;
        let Some((program, arguments)) = words.split_first() else {
            return Err(self.error("is empty; name a program, as in [\"./handle\"]"));
        };
        let program = program.secret(Show::All, |program| match program.trim() {
            "" => Err("the program's name is empty".to_owned()),
            program => Ok(program.to_owned()),
        });
        let arguments = arguments.iter().map(|word| word.secret(Show::Nothing, |w| Ok(w.into())));
        std::iter::once(program).chain(arguments).collect()
    }

    /// A relative path starts at the configuration file, wherever the process was started.
    pub fn path(&self) -> Result<PathBuf, Error> {
        let file = self.sources.file.as_ref().and_then(|file| file.path.as_deref());
        let folder = file.and_then(|path| path.parent()).unwrap_or("".as_ref());
        Ok(folder.join(self.text()?))
    }

    /// The one of `values` that stands where the written choice stands in the spec.
    pub fn choice<T: Copy>(&self, values: &[T]) -> Result<T, Error> {
        let Kind::Choice(names) = *self.kind else { panic!("not a choice in the spec") };
        assert_eq!(names.len(), values.len());
        Ok(values[self.one_of(names)?])
    }

    pub fn integer<T: TryFrom<u64>>(&self) -> Result<T, Error> {
        let Kind::Integer(min, max) = *self.kind else { panic!("not an integer in the spec") };
        self.parse(|text| {
            let number = text.replace('_', "").parse().ok().filter(|n| (min..=max).contains(n));
            (number.and_then(|n| T::try_from(n).ok()))
                .ok_or_else(|| format!("{text:?} is not a whole number from {min} to {max}"))
        })
    }

    pub fn fraction(&self) -> Result<f64, Error> {
        self.parse(|text| {
            let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |n| (n.trim(), 100.0));
            (number.parse().ok().map(|n: f64| n / whole).filter(|n| (0.0..=1.0).contains(n)))
                .ok_or_else(|| format!("{text:?} is not a share from 0 to 1, such as 0.01 or 1%"))
        })
    }

    pub fn duration(&self) -> Result<Duration, Error> {
        self.parse(units::duration)
    }

    pub fn duration_from(&self, least: Duration) -> Result<Duration, Error> {
        let duration = Some(self.duration()?).filter(|duration| *duration >= least);
        duration.ok_or_else(|| self.error(format!("must be at least {}", format_duration(least))))
    }

    /// The value as it was written, or the default.
    pub fn raw(&self) -> Result<String, Error> {
        match (&self.value, self.absent) {
            (Some(Value::String(_, text)), _) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(self.error(NOT_UTF8))
            }
            (Some(Value::String(_, text)), _) if text.contains('\0') => {
                Err(self.error("holds a NUL character; remove it"))
            }
            (Some(Value::String(_, text)), _) => Ok(text.clone()),
            (Some(Value::Bool(_, flag)), _) => Ok(flag.to_string()),
            (Some(Value::Num(_, Num::I64(number))), _) => Ok(number.to_string()),
            (Some(Value::Num(_, Num::F64(number))), _) => Ok(number.to_string()),
            (Some(Value::Array(..)), _) => Err(self.error("must be one value, not a list")),
            (Some(_), _) => Err(self.error("must be one value, not a table or a date")),
            (None, Absent::Is(default)) => Ok(default.to_owned()),
            (None, _) => Err(self.missing()),
        }
    }

    fn missing(&self) -> Error {
        let key = self.place.setting.rsplit('.').next().unwrap_or_default();
        match self.absent {
            Absent::Required(example) => {
                self.error(format!("is missing; add it, as in {key} = {example}"))
            }
            _ => self.error("is missing"),
        }
    }

    fn split(&self, text: &str) -> Result<Vec<Value>, Error> {
        if let Some(Value::Array(_, items)) = parse_inline(text) {
            return Ok(items);
        }
        let text = text.trim();
        if matches!(self.kind, Kind::Command) {
            return Err(self.error(
                "must be a list, since no shell splits it: [\"python3\", \"handle.py\"], or \
                 [\"sh\", \"-c\", \"...\"] for a shell",
            ));
        }
        // A pattern may hold commas of its own.
        if text.starts_with('^') {
            return Ok(vec![text.into()]);
        }
        let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        Ok(text.split(',').map(str::trim).filter(|i| !i.is_empty()).map(Value::from).collect())
    }

    fn one_of(&self, names: &[&str]) -> Result<usize, Error> {
        self.parse(|text| {
            (names.iter().position(|name| loose(name) == loose(text)))
                .ok_or_else(|| format!("{text:?} is not one of: {}", names.join(", ")))
        })
    }

    fn keys(&self) -> Result<Vec<&String>, Error> {
        match (&self.value, self.absent) {
            (Some(Value::Dict(_, table)), _) => Ok(table.keys().collect()),
            (Some(_), _) => Err(self.error(format!(
                "must be a table: write [{}] in single brackets, and its settings below",
                self.place.setting
            ))),
            (None, Absent::Required(_)) => Err(self.missing()),
            (None, _) => Ok(Vec::new()),
        }
    }

    fn child(&self, key: &str, kind: &'static Kind, absent: Absent) -> Self {
        let setting = join(&self.place.setting, key);
        let value = self.value.as_ref().and_then(Value::as_dict).and_then(|table| table.get(key));
        // What is missing belongs where its table is.
        let origin = value.and_then(|value| self.sources.origin(&setting, value));
        let place = Place { setting, origin: origin.or_else(|| self.place.origin.clone()) };
        Self { sources: self.sources, place, kind, absent, value: value.cloned() }
    }

    fn with_settings(
        &self,
        settings: &'static [Setting],
        type_name: Option<&str>,
    ) -> Result<Table<'a>, Error> {
        let known: Vec<&str> =
            settings.iter().map(|s| s.name).chain(type_name.map(|_| "type")).collect();
        let Some(key) = self.keys()?.into_iter().find(|key| !known.contains(&key.as_str())) else {
            return Ok(Table { node: self.clone(), settings });
        };
        let mut homes: Vec<String> = (ROOT.paths().into_iter())
            .filter_map(|(path, setting)| (setting.name == key).then_some(path))
            .collect();
        homes.dedup();
        let remedy = match type_name {
            Some(name) if self.kind.setting(key).is_some() => {
                format!("type {name:?} takes only: {}", known.join(", "))
            }
            _ if homes.is_empty() => suggest(key, &known),
            _ => format!("it belongs at {}; here {}", homes.join(" or "), suggest(key, &known)),
        };
        Err(self.unknown(key, &remedy))
    }

    fn unknown(&self, key: &str, remedy: &str) -> Error {
        self.child(key, &Kind::Text, Absent::Optional).error(format!("unknown setting; {remedy}"))
    }
}
