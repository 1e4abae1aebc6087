//! JSON pointers (RFC 6901), and finding what one points to in a single pass over the JSON.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::{Part, Unreadable, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer {
    text: String,
    steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Step {
    name: String,
    /// The name as a position in an array.
    position: Option<usize>,
}

impl Pointer {
    /// `text` starts with '/'.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if !text.split('~').skip(1).all(|rest| rest.starts_with(['0', '1'])) {
            return Err(format!("{text:?} is not a JSON pointer; write ~0 for '~' and ~1 for '/'"));
        }
        let step = |name: &str| Step {
            name: name.replace("~1", "/").replace("~0", "~"),
            position: name.parse().ok(),
        };
        Ok(Self { text: text.to_owned(), steps: text.split('/').skip(1).map(step).collect() })
    }

    /// The names and positions that it passes through.
    pub fn steps(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().map(|step| step.name.as_str())
    }

    #[inline]
    pub(crate) fn find<'a>(
        &self,
        part: Part,
        bytes: &'a [u8],
    ) -> Result<Option<Value<'a>>, Unreadable> {
        // A schema registry's serializers write a zero and the schema's id first.
        let bytes = if let [0, _, _, _, _, json @ ..] = bytes { json } else { bytes };
        let found = match offramp_core::text::decode(bytes) {
            Ok(Cow::Borrowed(json)) => self.find_in(part, json)?.map(Cow::from),
            Ok(Cow::Owned(json)) => self.find_in(part, &json)?.map(|of| of.to_owned().into()),
            Err(error) => return Err(Unreadable::JsonNotText(part, error)),
        };
        Ok(found.map(Value::Json))
    }

    /// It reads to the end, so that it agrees with a handler's parser: JSON that is cut short is
    /// refused, and of two equal names the last counts.
    fn find_in<'a>(&self, part: Part, json: &'a str) -> Result<Option<&'a str>, Unreadable> {
        let mut reader = serde_json::Deserializer::from_str(json);
        let found = Path(&self.steps).deserialize(&mut reader);
        match found.and_then(|found| reader.end().map(|()| found)) {
            Err(error) => Err(Unreadable::NotJson(part, error)),
            // JSON that was encoded twice is one string, and would otherwise just lack every field.
            Ok(None) if !json.trim_ascii_start().starts_with(['{', '[', 'n']) => {
                Err(Unreadable::WithoutFields(part))
            }
            Ok(found) => Ok(found),
        }
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Finds the JSON at the end of these steps.
#[derive(Clone, Copy)]
struct Path<'p>(&'p [Step]);

impl<'de> DeserializeSeed<'de> for Path<'_> {
    type Value = Option<&'de str>;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        match self.0.split_first() {
            Some((step, rest)) => from.deserialize_any(Child { step, rest: Path(rest) }),
            None => <&RawValue>::deserialize(from).map(|json| Some(json.get())),
        }
    }
}

/// Follows one step into an object or an array, and skips all else that is in it.
struct Child<'p> {
    step: &'p Step,
    rest: Path<'p>,
}

macro_rules! without_children {
    ($($visit:ident($($kind:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $kind)?) -> Result<Self::Value, E> {
            Ok(None)
        }
    )*};
}

impl<'de> Visitor<'de> for Child<'_> {
    type Value = Option<&'de str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(is_wanted) = object.next_key_seed(IsName(&self.step.name))? {
            match is_wanted {
                true => found = object.next_value_seed(self.rest)?,
                false => _ = object.next_value::<IgnoredAny>()?,
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let (mut found, mut position) = (None, 0);
        loop {
            let item = match self.step.position == Some(position) {
                true => array.next_element_seed(self.rest)?,
                false => array.next_element::<IgnoredAny>()?.map(|_| found),
            };
            let Some(item) = item else { return Ok(found) };
            (found, position) = (item, position + 1);
        }
    }

    without_children!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );
}

/// Compares a name in an object without copying it.
struct IsName<'p>(&'p str);

impl<'de> DeserializeSeed<'de> for IsName<'_> {
    type Value = bool;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<bool, D::Error> {
        from.deserialize_str(self)
    }
}

impl Visitor<'_> for IsName<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    #[inline]
    fn visit_str<E>(self, name: &str) -> Result<bool, E> {
        Ok(name == self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value as Json;

    use super::*;

    const NAME: &str = "[ab01~/\"é]?";

    fn json() -> impl Strategy<Value = Json> {
        let single = prop_oneof![
            Just(Json::Null),
            any::<bool>().prop_map(Json::from),
            any::<i64>().prop_map(Json::from),
            NAME.prop_map(Json::from),
        ];
        single.prop_recursive(3, 200, 8, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Json::from),
                prop::collection::vec((NAME, inner), 0..12).prop_map(Json::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_finds_what_a_full_parser_finds(json in json(), steps in prop::collection::vec(NAME, 1..3)) {
            let escaped = |step: &String| format!("/{}", step.replace('~', "~0").replace('/', "~1"));
            let (pointer, text) = (String::from_iter(steps.iter().map(escaped)), format!("{json:#}"));
            let found = Pointer::parse(&pointer).unwrap().find_in(Part::Value, &text);
            let is_single = json.is_string() || json.is_number() || json.is_boolean();
            prop_assert_eq!(found.is_err(), is_single);
            let found = found.unwrap_or_default().map(|found| found.parse::<Json>().unwrap());
            prop_assert_eq!(found.as_ref(), json.pointer(&pointer));
        }
    }
}
