//! Puts a scenario together from a name or a file, and the flags that change it.

use std::io::ErrorKind;
use std::path::Path;

use sidestep::sim::Scenario;
use sidestep_util::text;

use super::error::Error;
use super::fields::Field;
use super::file;
use super::named::Named;

const LONGEST_FILE: u64 = 1 << 20;

/// `flags` are fields that have a flag of their own, which wins over `set`.
pub(super) fn scenario(
    source: &Path,
    set: &[String],
    flags: &[(&str, &Option<String>)],
) -> Result<Scenario, Error> {
    let mut scenario = match source.to_str().and_then(Named::find) {
        Some(named) => named.scenario(),
        None => load(source)?,
    };
    for entry in set {
        let (name, value) = file::split(entry).ok_or_else(|| Error::Set(entry.clone()))?;
        Field::named(name)?.assign(&mut scenario, value)?;
    }
    for (name, value) in flags {
        if let Some(value) = value {
            Field::named(name)?.assign(&mut scenario, value)?;
        }
    }
    Ok(scenario)
}

fn load(path: &Path) -> Result<Scenario, Error> {
    let bytes = text::read(path, LONGEST_FILE).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => Error::NoScenario(path.into()),
        _ => Error::Unreadable(path.into(), cause),
    })?;
    file::read(&text::decode(&bytes)).map_err(|cause| Error::File(path.into(), cause))
}
