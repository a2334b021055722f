//! A value that a setting does not accept, or a settings file that cannot be used.

use std::ffi::OsStr;
use std::fmt::Display;
use std::path::Path;

/// The variable that names the file.
pub(super) const CONFIG: &str = "SIDESTEP_CONFIG";

/// A value that a setting does not accept, or a settings file that cannot be used. It reads
/// `SIDESTEP_FLOW="fast" is not valid: expected rtt, tokens or off`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct SettingError {
    variable: &'static str,
    message: String,
}

impl SettingError {
    pub(super) fn because(variable: &'static str, value: &OsStr, cause: impl Display) -> Self {
        Self { variable, message: format!("{variable}={value:?} is not valid: {cause}") }
    }

    /// A fault of the settings file that is not one of a value.
    pub(super) fn of_file(cause: impl Display) -> Self {
        Self { variable: CONFIG, message: cause.to_string() }
    }

    pub(super) fn in_file(self, path: &Path, line: Option<usize>) -> Self {
        Self { message: format!("{}: {}", place(path, line), self.message), ..self }
    }

    /// The setting's environment variable.
    pub fn variable(&self) -> &str {
        self.variable
    }
}

pub(super) fn place(path: &Path, line: Option<usize>) -> String {
    let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
    format!("settings file {path:?}{line}")
}
