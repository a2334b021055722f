//! Reads and writes scenario files: one `field = value` on each line.

use std::collections::HashMap;

use sidestep::sim::Scenario;
use sidestep_util::names::fold;
use sidestep_util::text::trimmed;
use sidestep_util::units::whole_number;

use super::fields::{self, FIELDS, Field};

const FORMAT: u64 = 1;

pub(super) fn read(text: &str) -> Result<Scenario, String> {
    let mut entries = Vec::new();
    for (line, content) in (1..).zip(text.lines()) {
        let content = trimmed(content.split('#').next().unwrap_or_default());
        if !content.is_empty() {
            let expected = "expected `field = value`, or a comment that starts with #";
            entries.push((line, split(content).ok_or_else(|| format!("line {line}: {expected}"))?));
        }
    }
    // A later format may have other fields, so its number is the error to give.
    let (formats, entries): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|(_, (name, _))| fold(name) == "format");
    formats.first().ok_or_else(|| format!("it has no line `format = {FORMAT}`"))?;
    for (line, (_, number)) in formats {
        if whole_number(number) != Some(FORMAT) {
            return Err(format!(
                "line {line}: the format is `{}`, and this release reads only {FORMAT}",
                number.escape_debug()
            ));
        }
    }
    let (mut scenario, mut seen) = (Scenario::default(), HashMap::new());
    for (line, (name, value)) in entries {
        let here = |cause| format!("line {line}: {cause}");
        let name = Field::named(name).map_err(here)?.name;
        if let Some(first) = seen.insert(name, line) {
            return Err(here(format!("`{name}` was already set on line {first}")));
        }
        fields::assign(&mut scenario, name, value).map_err(here)?;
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
