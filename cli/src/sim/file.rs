//! Reads and writes scenario files: one `field = value` on each line.

use sidestep::sim::Scenario;
use sidestep_util::names::fold;
use sidestep_util::text::trimmed;
use sidestep_util::units::whole_number;

use super::fields::{FIELDS, Field, FieldError};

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

pub(super) fn read(text: &str) -> Result<Scenario, FileError> {
    let mut entries = Vec::new();
    for (line, content) in (1..).zip(text.lines()) {
        let content = trimmed(content.split('#').next().unwrap_or_default());
        if !content.is_empty() {
            entries.push((line, split(content).ok_or(FileError::Syntax(line))?));
        }
    }
    // A later format may have other fields, so its number is the error to give.
    let (formats, entries): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|(_, (name, _))| fold(name) == "format");
    formats.first().ok_or(FileError::NoFormat)?;
    for (line, (_, number)) in formats {
        if whole_number(number) != Some(FORMAT) {
            return Err(FileError::Format(line, number.into()));
        }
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
