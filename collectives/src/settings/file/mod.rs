//! Reads a settings file: `NAME = value` on each line.

mod entry;
mod rewrite;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use entry::Entry;
use sidestep_util::text;
use sidestep_util::units::whole_number;

use super::environment::{Environment, Origin, unknown};
use super::error::{CONFIG, SettingError, place};
use super::rules::parse::RuleList;
use super::table::{PREFIX, Setting};

const FORMAT: u64 = 1;
const LONGEST: u64 = 1 << 20;

/// The lines of a settings file.
#[derive(Clone, Debug)]
pub struct SettingsFile {
    path: PathBuf,
    lines: Vec<String>,
}

impl SettingsFile {
    pub(super) fn read(path: &Path) -> Result<Self, SettingError> {
        let refuse = |cause: &dyn Display| SettingError::of_file(cause).in_file(path, None);
        // Every rank reads it, and `sidestep run` before them, so a pipe would be empty or would block.
        if fs::metadata(path).is_ok_and(|file| !file.is_file()) {
            return Err(refuse(&"cannot read it: it is not a regular file"));
        }
        let bytes = text::read(path, LONGEST).map_err(|cause| match cause.kind() {
            ErrorKind::FileTooLarge => refuse(&cause),
            _ => refuse(&format!("cannot read it: {cause}")),
        })?;
        let text = text::decode(&bytes);
        if text.contains('\0') {
            return Err(refuse(&"it is not text in UTF-8; save it as that"));
        }
        let lines = text.lines().map(String::from).collect();
        let file = Self { path: path.into(), lines };
        // A later format may have other lines, so its number is the error to give.
        file.check_format()?;
        Ok(file)
    }

    fn check_format(&self) -> Result<(), SettingError> {
        for (line, text) in (1..).zip(&self.lines) {
            let Ok(Some(entry)) = Entry::read(text) else { continue };
            let cause = match whole_number::<u64>(entry.value) {
                _ if entry.stem() != "FORMAT" => continue,
                Some(FORMAT) => continue,
                Some(later @ FORMAT..) => format!(
                    "format {later} is from a newer Sidestep, and this release reads only {FORMAT}"
                ),
                _ => format!("{:?} is not a format: expected {FORMAT}", entry.value),
            };
            return Err(SettingError::of_file(cause).in_file(&self.path, Some(line)));
        }
        Ok(())
    }

    /// Gives `found` each value that it does not have yet, and tells it of each fault.
    pub(super) fn apply(&self, found: &mut Environment) {
        for (line, text) in (1..).zip(&self.lines) {
            let Some(entry) = Entry::read(text).map_err(SettingError::of_file).transpose() else {
                continue;
            };
            if let Err(error) = entry.and_then(|entry| self.take(line, &entry, found)) {
                // Then it is some other kind of file, and each of its lines would be an error.
                let is_hopeless = found.errors.len() >= Setting::ALL.len();
                found.errors.push(error.in_file(&self.path, Some(line)));
                if is_hopeless {
                    return;
                }
            }
        }
    }

    fn take(
        &self,
        line: usize,
        entry: &Entry,
        found: &mut Environment,
    ) -> Result<(), SettingError> {
        let stem = entry.stem();
        if stem == "FORMAT" || entry.value.is_empty() {
            return Ok(());
        }
        let Some(setting) = Setting::named(&format!("{PREFIX}{stem}")) else {
            found.unknown.push(format!(
                "{}: {}",
                place(&self.path, Some(line)),
                unknown(entry.name)
            ));
            return Ok(());
        };
        let (variable, value) = (setting.variable(), entry.value.as_ref());
        let first = match found.origin(variable) {
            _ if variable == CONFIG => {
                return Err(SettingError::of_file("a settings file cannot name another"));
            }
            Some(Origin::Variable) => return Ok(()),
            Some(Origin::Line(first)) => first,
            None => {
                found.origins.push((variable, Origin::Line(line)));
                return setting.assign(&mut found.settings, value);
            }
        };
        let mut again = found.settings.clone();
        setting.assign(&mut again, value)?;
        if variable == RuleList::VARIABLE {
            let merged = found.settings.by_size.merge(&again.by_size);
            merged.map_err(|cause| SettingError::because(variable, value, cause))
        } else if again == found.settings {
            Ok(())
        } else {
            Err(SettingError::of_file(format!("{variable} has another value on line {first}")))
        }
    }
}
