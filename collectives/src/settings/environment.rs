//! Reads the settings from environment variables.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use super::{Setting, SettingError, Settings};

const PREFIX: &str = "SIDESTEP_";

/// All that the environment says, the good with the bad.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// Every good value, and the default in place of each bad one.
    pub settings: Settings,
    /// The bad values, by variable name.
    pub errors: Vec<SettingError>,
    /// The variables that look like settings and are not, by name.
    pub unknown: Vec<UnknownVariable>,
    given: Vec<&'static str>,
}

impl Environment {
    /// Reads this process's variables.
    pub fn read() -> Self {
        Self::from_variables(std::env::vars_os())
    }

    /// Reads this process's variables, with `overrides` in place of those of the same names.
    ///
    /// # Errors
    /// If an override is not a setting.
    pub fn read_with(overrides: &[(&OsStr, &OsStr)]) -> Result<Self, String> {
        let is_setting = |name: &OsStr| Setting::ALL.iter().any(|it| it.variable() == name);
        if let Some((name, _)) = overrides.iter().find(|(name, _)| !is_setting(name)) {
            let upper = name.to_string_lossy().to_ascii_uppercase();
            let nearest = nearest(upper.strip_prefix(PREFIX).unwrap_or(&upper));
            return Err(format!("{name:?} is not a setting; the nearest is {nearest}"));
        }
        let mut variables: Vec<_> = std::env::vars_os().collect();
        for &(name, value) in overrides {
            variables.retain(|(other, _)| other != name);
            variables.push((name.into(), value.into()));
        }
        Ok(Self::from_variables(variables))
    }

    pub(super) fn from_variables(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        let mut found = Self::default();
        for (name, value) in variables {
            found.take(&name.as_ref().to_string_lossy(), unwrapped(value.as_ref()));
        }
        found.errors.sort_by(|a, b| a.variable().cmp(b.variable()));
        found.unknown.sort_by(|a, b| a.name.cmp(&b.name));
        found
    }

    /// Whether `variable` holds a value, good or bad.
    pub fn is_set(&self, variable: &str) -> bool {
        self.given.contains(&variable)
    }

    fn take(&mut self, name: &str, value: &OsStr) {
        if value.is_empty() {
            return;
        }
        if let Some(setting) = Setting::ALL.iter().find(|setting| setting.variable() == name) {
            self.given.push(setting.variable());
            self.errors.extend(setting.assign(&mut self.settings, value).err());
        } else if let Some(stem) = name.to_ascii_uppercase().strip_prefix(PREFIX) {
            self.unknown.push(UnknownVariable { name: name.to_owned(), nearest: nearest(stem) });
        }
    }
}

/// Drops the spaces, line ends and quotes that job scripts and `--env-file` leave around a value.
pub(crate) fn unwrapped(value: &OsStr) -> &OsStr {
    let mut bytes = value.as_bytes().trim_ascii();
    while let [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] = bytes {
        bytes = inner.trim_ascii();
    }
    OsStr::from_bytes(bytes)
}

fn nearest(stem: &str) -> &'static str {
    let likeness = |variable: &str| {
        let real = &variable[PREFIX.len()..];
        // Edit distance finds slips of the finger; shared letter pairs find missing words.
        strsim::normalized_damerau_levenshtein(stem, real) + strsim::sorensen_dice(stem, real)
    };
    let variables = Setting::ALL.iter().map(Setting::variable);
    variables.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).expect("there are settings")
}

/// A variable that looks like a setting and is not. It displays as the warning to give.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownVariable {
    name: String,
    nearest: &'static str,
}

impl fmt::Display for UnknownVariable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.escape_debug();
        write!(f, "{name} is not a setting and is ignored; the nearest is {}", self.nearest)
    }
}
