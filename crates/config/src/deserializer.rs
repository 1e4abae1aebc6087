//! Presents a [`Setting`] to serde.
//!
//! figment's own deserializer is not used, because it quotes values in its errors, which may be
//! passwords, and loses the setting's name inside a table that has a `type`.

use std::fmt::Display;
use std::path::Path;

use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};
use serde_json::json;

use crate::Error;
use crate::names::{loose, suggest};
use crate::setting::Setting;
use crate::shape::Shape;
use crate::values::{Template, required_text};

#[derive(Debug, thiserror::Error)]
pub(crate) enum DeserializeError {
    /// What a type says about its value. The enclosing table adds the setting and its origin.
    #[error("{0}")]
    Problem(String),
    #[error(transparent)]
    Located(#[from] Error),
}

type Result<T, E = DeserializeError> = std::result::Result<T, E>;
type Names = &'static [&'static str];

impl de::Error for DeserializeError {
    fn custom<T: Display>(problem: T) -> Self {
        Self::Problem(problem.to_string())
    }

    /// serde's own message would quote the value.
    fn invalid_type(_: de::Unexpected, expected: &dyn de::Expected) -> Self {
        Self::custom(format_args!("must be {expected}"))
    }

    fn invalid_value(value: de::Unexpected, expected: &dyn de::Expected) -> Self {
        Self::invalid_type(value, expected)
    }
}

impl<'de> Deserializer<'de> for Setting<'_> {
    type Error = DeserializeError;

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        unit_struct newtype_struct tuple tuple_struct identifier ignored_any
    }

    /// Every single value is text, because a variable cannot say which type it has.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_string(self.text()?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.choose(&["true", "false"])? == "true")
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(SeqDeserializer::new(self.items()?.into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Entries::new(self.keys()?.into_iter().map(|key| (key, self.at(key)))))
    }

    /// A unit is a table that has a `type` and no other settings.
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.refuse_unknown_keys(&[])?;
        visitor.visit_unit()
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        if name == "Template" {
            let folder = self.sources.path().and_then(Path::parent).unwrap_or("".as_ref()).into();
            let template = Template { text: self.unexpanded()?, place: self.place, folder };
            return json!(template).deserialize_any(visitor).map_err(de::Error::custom);
        }
        self.refuse_unknown_keys(fields)?;
        // A required setting is passed on even if it is missing, and reports that itself.
        let entries = (fields.iter().map(|&field| (field, self.at(field))))
            .filter(|(field, setting)| setting.value.is_some() || self.shape.requires(field));
        visitor.visit_map(Entries::new(entries))
    }

    /// A plain choice is written as its name. Under `#[schemars(tag = "type")]` the table's `type`
    /// picks the variant, and under `#[schemars(untagged)]` whether the value is a table does.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: Names,
        visitor: V,
    ) -> Result<V::Value> {
        if !self.shape.is_table() {
            return visitor.visit_enum(self.choose(names)?.into_deserializer());
        }
        let mut variants = names.iter().copied().zip(self.shape.variants());
        let variant = if self.shape.has("oneOf") {
            let chosen = self.choose_type(names)?;
            variants.find(|(name, _)| *name == chosen)
        } else {
            variants.find(|(_, shape)| shape.is_table() == self.is_table())
        };
        let (name, shape) = variant.expect("the schema has the enum's variants");
        let entry = (name, Self { shape, enum_shape: self.shape, ..self });
        visitor.visit_enum(MapAccessDeserializer::new(Entries::new([entry].into_iter())))
    }
}

impl IntoDeserializer<'_, DeserializeError> for Setting<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl Setting<'_> {
    fn text(&self) -> Result<String, Error> {
        required_text(&self.unexpanded()?).map_err(|problem| self.error(problem))
    }

    fn choose(&self, names: Names) -> Result<&'static str, Error> {
        let text = self.text()?;
        (names.iter().copied().find(|name| loose(name) == loose(&text)))
            .ok_or_else(|| self.error(format!("{text:?} is not one of: {}", names.join(", "))))
    }

    fn choose_type(&self, names: Names) -> Result<&'static str, Error> {
        let (keys, tag) = (self.keys()?, self.at("type"));
        if tag.is_written {
            return tag.choose(names);
        }
        Err(match keys.iter().find(|key| strsim::damerau_levenshtein(key, "type") <= 1) {
            Some(typo) => self.at(typo).error("unknown setting; did you mean \"type\"?"),
            None => tag.error(format!("is missing; set it to one of: {}", names.join(", "))),
        })
    }

    fn refuse_unknown_keys(&self, fields: Names) -> Result<(), Error> {
        let type_name = self.shape.child("type").0["const"].as_str();
        let known = Vec::from_iter(fields.iter().copied().chain(type_name.map(|_| "type")));
        let Some(key) = self.keys()?.into_iter().find(|key| !known.contains(key)) else {
            return Ok(());
        };
        let elsewhere = Shape::root().paths_to(key);
        let remedy = match type_name {
            Some(name) if self.enum_shape.standard_key(key).is_some() => {
                format!("type {name:?} takes only: {}", known.join(", "))
            }
            _ if elsewhere.is_empty() => suggest(key, &known),
            _ => format!("it belongs at {}; here {}", elsewhere.join(" or "), suggest(key, &known)),
        };
        Err(self.at(key).error(format!("unknown setting; {remedy}")))
    }
}

/// The entries of a table. A problem with a value is given its setting and origin here.
struct Entries<'a, I> {
    entries: I,
    current: Option<Setting<'a>>,
}

impl<I> Entries<'_, I> {
    fn new(entries: I) -> Self {
        Self { entries, current: None }
    }
}

impl<'de, 'a, 'k, I: Iterator<Item = (&'k str, Setting<'a>)>> MapAccess<'de> for Entries<'a, I> {
    type Error = DeserializeError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        let Some((key, setting)) = self.entries.next() else { return Ok(None) };
        self.current = Some(setting);
        seed.deserialize(key.into_deserializer()).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        let setting = self.current.take().expect("serde asks for the key first");
        let place = setting.place.clone();
        seed.deserialize(setting).map_err(|error| match error {
            DeserializeError::Problem(problem) => place.error(problem).into(),
            located => located,
        })
    }
}
