//! Reads and writes scenario files: one `field = value` on each line.

use sidestep::raw::simulation::Scenario;

use super::fields::{FIELDS, Field, FieldError};
use super::units::{Count, Unit, plain};

const FORMAT: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub(super) enum FileError {
    #[error("line {0}: {1}")]
    Field(usize, FieldError),
    #[error("line {0}: expected `field = value`, or a comment that starts with #")]
    Syntax(usize),
    #[error("line {line}: `{field}` was already set on line {first}")]
    Twice { line: usize, field: &'static str, first: usize },
    #[error("line {0}: the format is `{found}`, and this release reads only {FORMAT}", found = .1.escape_debug())]
    Format(usize, String),
    #[error("it has no line `format = {FORMAT}`")]
    NoFormat,
}

/// Text in UTF-8, or in UTF-16 as Windows writes it. Other bytes pass only in comments.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
}

pub(super) fn read(text: &str) -> Result<Scenario, FileError> {
    let text = text.replace("\r\n", "\n");
    let mut entries = Vec::new();
    for (line, content) in (1..).zip(text.split(['\n', '\r'])) {
        let content = content.split('#').next().unwrap_or_default().trim();
        if !content.is_empty() {
            entries.push((line, split(content).ok_or(FileError::Syntax(line))?));
        }
    }
    // A later format may have other fields, so its number is the error to give.
    let (formats, entries): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|(_, (name, _))| plain(name) == "format");
    formats.first().ok_or(FileError::NoFormat)?;
    for (line, (_, number)) in formats {
        let known: Option<u64> = Count(FORMAT..=FORMAT).read(number);
        known.ok_or_else(|| FileError::Format(line, number.into()))?;
    }
    let (mut scenario, mut seen) = (Scenario::default(), Vec::new());
    for (line, (name, value)) in entries {
        let field = Field::named(name).map_err(|cause| FileError::Field(line, cause))?;
        if let Some(&(field, first)) = seen.iter().find(|(other, _)| *other == field.name) {
            return Err(FileError::Twice { line, field, first });
        }
        seen.push((field.name, line));
        field.assign(&mut scenario, value).map_err(|cause| FileError::Field(line, cause))?;
    }
    Ok(scenario)
}

pub(super) fn write(scenario: &Scenario) -> String {
    let lines = FIELDS.iter().map(|field| format!("{} = {}\n", field.name, (field.show)(scenario)));
    format!("format = {FORMAT}\n{}", lines.collect::<String>())
}

/// The name and the value of `name = value` or `name: value`, without quotes.
pub(super) fn split(entry: &str) -> Option<(&str, &str)> {
    let is_wrapping = |c: char| c.is_whitespace() || "\"'“”‘’".contains(c);
    let (name, value) = entry.split_once(['=', ':'])?;
    Some((name.trim_matches(is_wrapping), value.trim_matches(is_wrapping)))
}
