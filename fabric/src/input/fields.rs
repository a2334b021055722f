//! Takes typed fields out of JSON as people type it, with errors that name the field.
//!
//! Deriving `Deserialize` is no shorter: it needs a `Deserializer` of its own to fold names and
//! take quoted numbers, and a function for each range and default.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use serde::Serialize;
use serde_json::{Map, Value, json};
use sidestep_util::names::{fold, nearest};
use sidestep_util::units;

use crate::Digest;

/// What is wrong, and in which field. The path grows as the error is passed up.
#[derive(Debug)]
pub(crate) struct FieldError {
    path: String,
    problem: String,
}

pub(crate) type Parsed<T> = Result<T, FieldError>;

/// Checks a value, and converts it.
pub(crate) trait Reader<T>: FnMut(Value) -> Parsed<T> {}

impl<T, F: FnMut(Value) -> Parsed<T>> Reader<T> for F {}

impl FieldError {
    pub(crate) fn new(problem: impl Display) -> Self {
        Self { path: String::new(), problem: problem.to_string() }
    }

    pub(crate) fn expected(what: impl Display, found: &Value) -> Self {
        let found = match found {
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            scalar => scalar.to_string().chars().take(80).collect::<String>(),
        };
        Self::new(format_args!("expected {what}, not {found}"))
    }

    pub(crate) fn within(mut self, step: impl Display) -> Self {
        let dot = if self.path.is_empty() || self.path.starts_with('[') { "" } else { "." };
        self.path = format!("{step}{dot}{}", self.path);
        self
    }
}

impl Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.path {
            "" => f.write_str(&self.problem),
            path => write!(f, "`{}`: {}", path.escape_debug(), self.problem),
        }
    }
}

/// The fields of one object. Null counts as absent, and errors wait for [`Self::finish`].
pub(crate) struct Fields {
    unread: Map<String, Value>,
    known: Vec<&'static str>,
    first_error: Parsed<()>,
}

impl Fields {
    pub(crate) fn new(value: Value) -> Parsed<Self> {
        Ok(Self { unread: object(value)?, known: Vec::new(), first_error: Ok(()) })
    }

    /// A later format may have other fields, so its number is the error to give.
    pub(crate) fn of_format(latest: u8, value: Value) -> Parsed<Self> {
        let mut fields = Self::new(value)?;
        match fields.optional("format", Ok) {
            Some(found) if !(1..=latest).any(|known| as_float(&found) == Some(known.into())) => {
                let known = Vec::from_iter((1..=latest).map(|it| it.to_string())).join(" or ");
                let expected = known + ", which is all that this Sidestep reads";
                Err(FieldError::expected(expected, &found).within("format"))
            }
            _ => Ok(fields),
        }
    }

    pub(crate) fn optional<T>(
        &mut self,
        name: &'static str,
        mut read: impl Reader<T>,
    ) -> Option<T> {
        self.known.push(name);
        let value = self.unread.remove(name).or_else(|| {
            let name = fold(name);
            let key = self.unread.keys().find(|key| fold(key) == name)?.clone();
            self.unread.remove(&key)
        });
        read(value.filter(|value| !value.is_null())?).map_err(|error| self.fail(name, error)).ok()
    }

    pub(crate) fn or_default<T: Default>(&mut self, name: &'static str, read: impl Reader<T>) -> T {
        self.optional(name, read).unwrap_or_default()
    }

    pub(crate) fn required<T: Default>(&mut self, name: &'static str, read: impl Reader<T>) -> T {
        let value = self.optional(name, read);
        value.ok_or_else(|| self.fail(name, FieldError::new("it is required"))).unwrap_or_default()
    }

    /// Returns `parsed` if all is well. A misspelt name comes first: it explains a missing one.
    pub(crate) fn finish<T>(self, parsed: T) -> Parsed<T> {
        let Some(key) = self.unread.keys().next() else { return self.first_error.map(|()| parsed) };
        if let Some(name) = self.known.iter().find(|name| fold(name) == fold(key)) {
            return Err(FieldError::new("it is given twice").within(name));
        }
        let problem =
            format!("there is no such field; the nearest is `{}`", nearest(key, self.known));
        Err(FieldError::new(problem).within(key))
    }

    fn fail(&mut self, name: &str, error: FieldError) {
        if self.first_error.is_ok() {
            self.first_error = Err(error.within(name));
        }
    }
}

/// Text, exactly as it is.
pub(crate) fn text(value: Value) -> Parsed<String> {
    match value {
        Value::String(text) if !text.contains('\0') => Ok(text),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        other => Err(FieldError::expected("text, in quotes", &other)),
    }
}

/// Text that is not blank, exactly as it is.
pub(crate) fn filled(value: Value) -> Parsed<String> {
    let text = text(value)?;
    if text.trim().is_empty() { Err(FieldError::new("it is empty")) } else { Ok(text) }
}

/// Text that is not blank, without the spaces around it.
pub(crate) fn word(value: Value) -> Parsed<String> {
    Ok(filled(value)?.trim().into())
}

fn as_float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

pub(crate) fn number(range: RangeInclusive<f64>) -> impl Reader<f64> {
    move |value| {
        let expected = || format!("a number from {} to {}", range.start(), range.end());
        let number = as_float(&value).filter(|number| range.contains(number));
        number.ok_or_else(|| FieldError::expected(expected(), &value))
    }
}

/// Takes `4`, `4.0` and `"4"`. The range must be one that a float holds exactly.
pub(crate) fn whole<T: TryFrom<i64>>(range: RangeInclusive<i64>) -> impl Reader<T> {
    move |value| {
        // As text, "1.000" is a thousand in much of the world.
        let is_ambiguous = value.as_str().is_some_and(|text| text.trim().ends_with(".000"));
        let number = as_float(&value).filter(|number| number.fract() == 0.0 && !is_ambiguous);
        let number = number.map(|number| number as i64).filter(|number| range.contains(number));
        let expected = || format!("a whole number from {} to {}", range.start(), range.end());
        let number = number.and_then(|number| number.try_into().ok());
        number.ok_or_else(|| FieldError::expected(expected(), &value))
    }
}

pub(crate) fn switch(value: Value) -> Parsed<bool> {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    units::switch(text.trim()).ok_or_else(|| FieldError::expected("true or false", &value))
}

/// The choices go by the names that they are serialized with.
pub(crate) fn one_of<T: Copy + Serialize>(choices: &[T]) -> impl Reader<T> {
    move |value| {
        let names = choices.iter().map(|choice| text(json!(choice))).collect::<Parsed<Vec<_>>>()?;
        let typed = fold(value.as_str().unwrap_or_default());
        let found = names.iter().position(|name| fold(name) == typed);
        let unknown = || FieldError::expected(format!("one of {}", names.join(", ")), &value);
        found.map(|index| choices[index]).ok_or_else(unknown)
    }
}

pub(crate) fn digest(value: Value) -> Parsed<Digest> {
    let parsed = value.as_str().and_then(Digest::parse);
    parsed.ok_or_else(|| FieldError::expected("sha256: and 64 hex digits", &value))
}

pub(crate) fn list<T>(mut read: impl Reader<T>) -> impl Reader<Vec<T>> {
    move |value| {
        let Value::Array(items) = value else {
            return Err(FieldError::expected("a list, in [ ]", &value));
        };
        let item = |(index, item)| read(item).map_err(|error| error.within(format!("[{index}]")));
        items.into_iter().enumerate().map(item).collect()
    }
}

pub(crate) fn map<T>(mut read: impl Reader<T>) -> impl Reader<BTreeMap<String, T>> {
    move |value| {
        let entry =
            |(key, value)| Ok((String::clone(&key), read(value).map_err(|e| e.within(key))?));
        object(value)?.into_iter().map(entry).collect()
    }
}

fn object(value: Value) -> Parsed<Map<String, Value>> {
    match value {
        Value::Object(object) => Ok(object),
        other => Err(FieldError::expected("an object, in { }", &other)),
    }
}
