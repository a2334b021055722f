//! Reads the files that people write.

mod fields;

use std::fmt;
use std::path::Path;

pub(crate) use fields::*;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use sidestep_util::text;

const LONGEST_FILE: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InputError(String);

impl InputError {
    pub(crate) fn new(file: &Path, problem: impl fmt::Display) -> Self {
        Self(format!("{}: {problem}", file.display()))
    }
}

/// The text of a file in UTF-8, or in UTF-16 as Windows writes it.
pub(crate) fn read_text(path: &Path) -> Result<String, InputError> {
    let bytes = text::read(path, LONGEST_FILE).map_err(|cause| InputError::new(path, cause))?;
    let text = text::decode_strictly(&bytes, text::UTF_8);
    text.ok_or_else(|| InputError::new(path, "it is not text in UTF-8; save it as that"))
}

/// Each of the JSON values in a file. Comments and trailing commas pass.
pub(crate) fn read_values(path: &Path) -> Result<Vec<Value>, InputError> {
    let text = read_text(path)?;
    let values = serde_json_lenient::Deserializer::from_str(&text).into_iter::<Unambiguous>();
    let values: Result<_, _> = values.map(|value| value.map(|value| value.0)).collect();
    values.map_err(|cause| InputError::new(path, format_args!("cannot read it as JSON: {cause}")))
}

/// The one JSON value in a file.
pub(crate) fn read_value(path: &Path) -> Result<Value, InputError> {
    match <[_; 1]>::try_from(read_values(path)?) {
        Ok([value]) => Ok(value),
        Err(values) if values.is_empty() => Err(InputError::new(path, "it is empty")),
        Err(_) => Err(InputError::new(path, "it holds more than one JSON value")),
    }
}

/// A value in which no object has a key twice. [`Value`] would silently keep the last.
struct Unambiguous(Value);

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Unambiguous(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            if object.contains_key(&key) {
                return Err(de::Error::custom(format_args!("{key:?} is given twice")));
            }
            object.insert(key, entries.next_value::<Unambiguous>()?.0);
        }
        Ok(object.into())
    }
}
