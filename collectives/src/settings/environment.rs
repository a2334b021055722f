//! The settings that were found, with the origin of each and the faults.

use sidestep_util::names;

use super::error::SettingError;
use super::table::{PREFIX, Setting, Settings};

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Its environment variable.
    Variable,
    /// This line of the settings file, and perhaps later ones.
    Line(usize),
}

/// All that the environment says, the good with the bad.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// Every good value, and the default in place of each bad one.
    pub settings: Settings,
    /// The bad values, by variable name, and then the faults of the file.
    pub errors: Vec<SettingError>,
    /// A warning for each name that looks like a setting and is not.
    pub unknown: Vec<String>,
    pub(super) origins: Vec<(&'static str, Origin)>,
    pub(super) inherited: Vec<(&'static str, String)>,
}

impl Environment {
    pub(super) fn into_settings(self) -> Result<Settings, SettingError> {
        self.errors.into_iter().next().map_or(Ok(self.settings), Err)
    }

    /// Where `variable` got a value, good or bad.
    pub fn origin(&self, variable: &str) -> Option<Origin> {
        self.origins.iter().find(|(name, _)| *name == variable).map(|(_, origin)| *origin)
    }

    /// The values set for UCX or NCCL that stand in for `variable`, in the order in which they count.
    pub fn follows(&self, variable: &str) -> Vec<String> {
        let sources = self.inherited.iter().filter(|(name, _)| *name == variable);
        sources.map(|(_, source)| source.clone()).collect()
    }

    /// A warning for each value set for UCX or NCCL that cannot stand in.
    pub fn ignored(&self) -> &[String] {
        &self.settings.site.ignored
    }

    /// Whether `variable` holds a value, good or bad.
    pub fn is_set(&self, variable: &str) -> bool {
        self.origin(variable).is_some()
    }
}

/// The variable of the setting that `name` is most like, with or without its prefix.
pub(super) fn nearest(name: &str) -> String {
    let name = name.to_ascii_uppercase();
    let stems = Setting::ALL.iter().map(|setting| &setting.variable()[PREFIX.len()..]);
    format!("{PREFIX}{}", names::nearest(name.strip_prefix(PREFIX).unwrap_or(&name), stems))
}

pub(super) fn unknown(name: &str) -> String {
    let nearest = nearest(name);
    format!("{} is not a setting and is ignored; the nearest is {nearest}", name.escape_debug())
}
