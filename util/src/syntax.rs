//! How each kind of value is spelt, in settings and in scenarios.

use std::ffi::OsStr;
use std::ops::RangeInclusive;

use crate::names::fold;
use crate::units::{switch, whole_number};

/// One way to write a `T`.
pub trait Syntax<T> {
    /// The values taken, worded to follow "expected".
    fn accepts(&self) -> String;

    /// Reads text that has no spaces or quotes around it.
    fn read(&self, text: &OsStr) -> Option<T>;

    /// What is wrong with `text`, where there is more to say than what is accepted.
    fn objection(&self, _text: &OsStr) -> Option<String> {
        None
    }

    /// The canonical spelling. It is empty for "unset".
    fn show(&self, value: &T) -> String;

    /// The limits that the type does not enforce. They hold for values from code too.
    fn is_valid(&self, _value: &T) -> bool {
        true
    }

    /// Reads a value that is within the limits.
    fn parse(&self, text: &OsStr) -> Option<T> {
        self.read(text).filter(|value| self.is_valid(value))
    }
}

pub struct Optional<S>(pub S);

impl<T, S: Syntax<T>> Syntax<Option<T>> for Optional<S> {
    fn accepts(&self) -> String {
        self.0.accepts()
    }

    fn read(&self, text: &OsStr) -> Option<Option<T>> {
        self.0.read(text).map(Some)
    }

    fn show(&self, value: &Option<T>) -> String {
        value.as_ref().map(|value| self.0.show(value)).unwrap_or_default()
    }

    fn is_valid(&self, value: &Option<T>) -> bool {
        value.as_ref().is_none_or(|value| self.0.is_valid(value))
    }
}

/// Keywords for one special value, of which the first is canonical, and the syntax of the rest.
pub struct Or<T, S>(pub &'static [&'static str], pub T, pub S);

impl<T: Copy + PartialEq, S: Syntax<T>> Syntax<T> for Or<T, S> {
    fn accepts(&self) -> String {
        format!("{}, or {}", self.0[0], self.2.accepts())
    }

    fn read(&self, text: &OsStr) -> Option<T> {
        let is_keyword = self.0.iter().any(|keyword| text.eq_ignore_ascii_case(keyword));
        if is_keyword { Some(self.1) } else { self.2.parse(text) }
    }

    fn show(&self, value: &T) -> String {
        if *value == self.1 { self.0[0].into() } else { self.2.show(value) }
    }

    fn is_valid(&self, value: &T) -> bool {
        *value == self.1 || self.2.is_valid(value)
    }
}

pub struct Switch;

impl Syntax<bool> for Switch {
    fn accepts(&self) -> String {
        "on or off (also 1 or 0, yes or no, true or false)".into()
    }

    fn read(&self, text: &OsStr) -> Option<bool> {
        switch(text.to_str()?)
    }

    fn show(&self, value: &bool) -> String {
        if *value { "on" } else { "off" }.into()
    }
}

/// Names and their values. A name such as `off` has all the spellings of a [`Switch`].
pub struct OneOf<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Syntax<T> for OneOf<T> {
    fn accepts(&self) -> String {
        let names: Vec<_> = self.0.iter().map(|(name, _)| *name).collect();
        let (last, others) = names.split_last().expect("a choice has alternatives");
        format!("{} or {last}", others.join(", "))
    }

    fn read(&self, text: &OsStr) -> Option<T> {
        let meaning = |text| switch(text).ok_or_else(|| fold(text));
        let wanted = meaning(text.to_str()?);
        self.0.iter().find(|(name, _)| meaning(name) == wanted).map(|(_, value)| *value)
    }

    fn show(&self, value: &T) -> String {
        self.0.iter().find(|(_, named)| named == value).map_or("", |(name, _)| name).into()
    }
}

pub struct Number(pub RangeInclusive<u64>);

impl<T: Copy + TryFrom<u64> + TryInto<u64> + ToString> Syntax<T> for Number {
    fn accepts(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }

    fn read(&self, text: &OsStr) -> Option<T> {
        whole_number(text.to_str()?)
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn is_valid(&self, &value: &T) -> bool {
        value.try_into().is_ok_and(|value| self.0.contains(&value))
    }
}

/// A whole percentage, with or without its sign.
pub struct Percent(pub RangeInclusive<u32>);

impl Syntax<u32> for Percent {
    fn accepts(&self) -> String {
        format!("a whole percentage from {}% to {}%", self.0.start(), self.0.end())
    }

    fn read(&self, text: &OsStr) -> Option<u32> {
        let text = text.to_str()?;
        whole_number(text.strip_suffix('%').unwrap_or(text))
    }

    fn show(&self, value: &u32) -> String {
        format!("{value}%")
    }

    fn is_valid(&self, value: &u32) -> bool {
        self.0.contains(value)
    }
}
