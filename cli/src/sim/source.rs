//! Puts a scenario together from a name or a file, and the flags that change it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sidestep::raw::sim::Scenario;
use sidestep::raw::text::decode;

use super::fields::Field;
use super::named::Named;
use super::{Error, file};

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
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            Err(Error::NoScenario(path.into()))
        }
        Err(cause) => Err(Error::Unreadable(path.into(), cause)),
        Ok(len) if len as u64 > LONGEST_FILE => Err(Error::TooLong(path.into())),
        Ok(_) => file::read(&decode(&bytes)).map_err(|cause| Error::File(path.into(), cause)),
    }
}
