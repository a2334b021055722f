//! A value that a setting does not accept.

use std::ffi::{OsStr, OsString};

use super::Setting;

/// A value that a setting does not accept. It reads
/// `SIDESTEP_FLOW="fast" is not valid: expected rtt, tokens or off`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable}={value:?} is not valid: expected {accepts}")]
pub struct SettingError {
    variable: &'static str,
    value: OsString,
    accepts: String,
}

impl SettingError {
    pub(super) fn new(setting: &Setting, value: &OsStr) -> Self {
        Self { variable: setting.variable(), value: value.to_owned(), accepts: setting.accepts() }
    }

    /// The setting's environment variable.
    pub fn variable(&self) -> &str {
        self.variable
    }
}
