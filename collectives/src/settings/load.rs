//! Reads the settings from environment variables, and from the file that one of them names.

use std::ffi::{OsStr, OsString};

use sidestep_util::log;
use sidestep_util::text::unquoted;

use super::environment::{Environment, Origin, nearest, unknown};
use super::error::SettingError;
use super::file::SettingsFile;
use super::site::Variables;
use super::table::{PREFIX, Setting, Settings};

impl Settings {
    /// Reads the `SIDESTEP_` variables, and the file that `SIDESTEP_CONFIG` names. A setting that
    /// is in neither, or is empty, keeps its default, but those of `verbs` first follow UCX's and NCCL's.
    ///
    /// # Errors
    /// If a variable holds a value that it does not accept, or the file cannot be used.
    pub fn from_env() -> Result<Self, SettingError> {
        Environment::read().into_settings()
    }
}

impl Environment {
    /// Reads this process's variables.
    pub fn read() -> Self {
        Self::of_process(&Vec::from_iter(std::env::vars_os()))
    }

    fn of_process(variables: &[(OsString, OsString)]) -> Self {
        let mut found = Self::from_variables(variables.iter().map(|(name, value)| (name, value)));
        found.inherit(&Variables::read(variables, "/etc".as_ref()));
        found.logged()
    }

    /// Reads this process's variables, with `overrides` in place of those of the same names.
    ///
    /// # Errors
    /// If an override is not a setting.
    pub fn read_with(overrides: &[(&OsStr, &OsStr)]) -> Result<Self, String> {
        let is_setting = |name: &OsStr| Setting::ALL.iter().any(|it| it.variable() == name);
        if let Some((name, _)) = overrides.iter().find(|(name, _)| !is_setting(name)) {
            let nearest = nearest(&name.to_string_lossy());
            return Err(format!("{name:?} is not a setting; the nearest is {nearest}"));
        }
        let mut variables: Vec<_> = std::env::vars_os().collect();
        for &(name, value) in overrides {
            variables.retain(|(other, _)| other != name);
            variables.push((name.into(), value.into()));
        }
        Ok(Self::of_process(&variables))
    }

    pub(super) fn from_variables(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        let mut found = Self::default();
        for (name, value) in variables {
            found.take(&name.as_ref().to_string_lossy(), unquoted(value.as_ref()));
        }
        found.errors.sort_by(|a, b| a.variable().cmp(b.variable()));
        found.unknown.sort();
        match found.settings.config().map(SettingsFile::read) {
            Some(Ok(file)) => file.apply(&mut found),
            Some(Err(error)) => found.errors.push(error),
            None => {}
        }
        found
    }

    fn take(&mut self, name: &str, value: &OsStr) {
        if value.is_empty() {
            return;
        }
        if let Some(setting) = Setting::named(name) {
            self.origins.push((setting.variable(), Origin::Variable));
            self.errors.extend(setting.assign(&mut self.settings, value).err());
        } else if name.to_ascii_uppercase().starts_with(PREFIX) {
            self.unknown.push(unknown(name));
        }
    }

    /// Applies `SIDESTEP_LOG`, and logs what was set.
    fn logged(self) -> Self {
        if self.is_set("SIDESTEP_LOG") {
            log::set_level(self.settings.log);
        }
        let file = self.settings.config().unwrap_or("".as_ref());
        let is_good = |it: &&Setting| self.errors.iter().all(|bad| bad.variable() != it.variable());
        for setting in Setting::ALL.iter().filter(is_good) {
            let (name, value) =
                (setting.variable(), || setting.value(&self.settings).unwrap_or_default());
            match self.origin(name) {
                Some(Origin::Variable) => log!(Info, "{name}={} from the environment", value()),
                Some(Origin::Line(line)) => {
                    log!(Info, "{name}={} from {file:?}, line {line}", value())
                }
                None => match self.follows(name).join(", then ").as_str() {
                    "" => log!(Debug, "{name}={} by default", value()),
                    sources => log!(Info, "{name} follows {sources}"),
                },
            }
        }
        self.errors.iter().for_each(|error| log!(Error, "{error}"));
        self
    }
}
