//! One setting as it was written: its value before it has a type, and where it came from.

use std::fmt::Display;

use figment::value::{Num, Value};

use crate::Error;
use crate::error::Place;
use crate::shape::Shape;
use crate::sources::Sources;
use crate::spelling::{NOT_UTF8, join, parse_inline};

#[derive(Clone)]
pub(crate) struct Setting<'a> {
    pub sources: &'a Sources,
    pub place: Place,
    pub shape: Shape,
    /// The shape with all its variants, where `shape` has been narrowed to one of them.
    pub enum_shape: Shape,
    /// What was written, or else the default.
    pub value: Option<Value>,
    pub is_written: bool,
}

impl<'a> Setting<'a> {
    pub fn root(sources: &'a Sources, value: Value) -> Self {
        let (place, shape) = (Place { setting: String::new(), origin: None }, Shape::root());
        Self { sources, place, shape, enum_shape: shape, value: Some(value), is_written: true }
    }

    /// A setting of this table, or an entry of this map.
    pub fn at(&self, key: &str) -> Self {
        let (setting, shape) = (join(&self.place.setting, key), self.shape.child(key));
        let written = self.value.as_ref().and_then(Value::as_dict).and_then(|table| table.get(key));
        debug_assert!(written.is_some() || !shape.0.is_null(), "{setting} is not declared");
        let default = || Value::serialize(shape.0.get("default")?).ok();
        // An error in a setting that was left out points to the table that lacks it.
        let origin = written.and_then(|value| self.sources.origin(&setting, value));
        let place = Place { setting, origin: origin.or_else(|| self.place.origin.clone()) };
        let value = written.cloned().or_else(default);
        Self { place, shape, enum_shape: shape, value, is_written: written.is_some(), ..*self }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        self.place.error(problem)
    }

    pub fn is_table(&self) -> bool {
        matches!(self.value, Some(Value::Dict(..)))
    }

    pub fn keys(&self) -> Result<Vec<&str>, Error> {
        match &self.value {
            Some(Value::Dict(_, table)) => Ok(table.keys().map(String::as_str).collect()),
            Some(_) => Err(self.error(format!(
                "must be a table: write [{}] in single brackets, and its settings below",
                self.place.setting
            ))),
            None => Err(self.missing()),
        }
    }

    /// The items of a list, which may also be written as text with commas.
    pub fn items(&self) -> Result<Vec<Self>, Error> {
        let items = match &self.value {
            Some(Value::Array(_, items)) => items.clone(),
            Some(Value::Dict(..)) => return Err(self.error("must be a list, not a table")),
            Some(value @ Value::Num(..)) if self.shape.has("x-unsplit") => vec![value.clone()],
            _ => self.split(&self.unexpanded()?)?,
        };
        let shape = Shape(&self.shape.0["items"]);
        let item = |value| Self { shape, value: Some(value), place: self.place.clone(), ..*self };
        Ok(items.into_iter().map(item).collect())
    }

    /// A single value as text, with any `${NAME}` still in it.
    pub fn unexpanded(&self) -> Result<String, Error> {
        match self.value.as_ref().ok_or_else(|| self.missing())? {
            Value::String(_, text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(self.error(NOT_UTF8))
            }
            Value::String(_, text) if text.contains('\0') => {
                Err(self.error("holds a NUL character; remove it"))
            }
            Value::String(_, text) => Ok(text.clone()),
            Value::Bool(_, flag) => Ok(flag.to_string()),
            Value::Num(_, Num::I64(number)) => Ok(number.to_string()),
            Value::Num(_, Num::U64(number)) => Ok(number.to_string()),
            Value::Num(_, Num::F64(number)) => Ok(number.to_string()),
            Value::Array(..) => Err(self.error("must be one value, not a list")),
            _ => Err(self.error("must be one value, not a table or a date")),
        }
    }

    fn missing(&self) -> Error {
        let key = self.place.setting.rsplit('.').next().unwrap_or_default();
        match self.shape.0["x-example"].as_str() {
            Some(example) => self.error(format!("is missing; add it, as in {key} = {example}")),
            None => self.error("is missing; add it"),
        }
    }

    fn split(&self, text: &str) -> Result<Vec<Value>, Error> {
        if let Some(Value::Array(_, items)) = parse_inline(text) {
            return Ok(items);
        }
        if self.shape.has("x-unsplit") {
            return Ok(vec![text.into()]);
        }
        if self.shape.has("x-command") {
            return Err(self.error(
                "must be a list, since no shell splits it: [\"python3\", \"handle.py\"], or \
                 [\"sh\", \"-c\", \"...\"] for a shell",
            ));
        }
        let text = text.trim();
        // A topic pattern may hold commas of its own.
        if text.starts_with('^') {
            return Ok(vec![text.into()]);
        }
        let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        Ok(text.split(',').map(str::trim).filter(|i| !i.is_empty()).map(Value::from).collect())
    }
}
