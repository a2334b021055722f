//! Changes some lines of a settings file, and keeps the rest as they were written.

use std::io;
use std::path::Path;

use super::{Entry, FORMAT, SettingsFile};
use crate::settings::rules::parse::RuleList;
use crate::settings::table::PREFIX;
use crate::settings::{Environment, Rule, SettingError, Settings, Shape, SizeRules};

impl SettingsFile {
    /// Reads the file, or starts one if there is none. It fails where `SIDESTEP_CONFIG` would.
    pub fn open_or_new(path: &Path) -> Result<Self, SettingError> {
        if let Ok(false) = path.try_exists() {
            let heading = "# Sidestep's settings. SIDESTEP_CONFIG=FILE loads them.".into();
            return Ok(Self {
                path: path.into(),
                lines: vec![heading, format!("format = {FORMAT}")],
            });
        }
        let file = Self::read(path)?;
        file.settings()?;
        Ok(file)
    }

    /// What the file alone says, or its first fault.
    pub fn settings(&self) -> Result<Settings, SettingError> {
        let mut found = Environment::default();
        self.apply(&mut found);
        found.into_settings()
    }

    /// Replaces the rules for one shape with a line that ends in the comment `note`.
    /// After an error the file is as before.
    pub fn set_rules(
        &mut self,
        shape: Shape,
        rules: &[Rule],
        note: &str,
    ) -> Result<(), SettingError> {
        let mut new = SizeRules::default();
        let added = rules.iter().try_for_each(|rule| new.add(shape, rule.clone()));
        added.map_err(|cause| SettingError::of_file(cause).in_file(&self.path, None))?;
        // The line keeps its note even when the defaults were best.
        let none = format!("{shape}: none");
        let value = if new.is_empty() { none.clone() } else { new.to_string() };
        self.replace(RuleList::VARIABLE, &value, note, |entry, text| {
            let mut others: SizeRules = entry.value.parse().unwrap_or_default();
            if !others.remove(shape) && entry.value != none {
                return Some(text.into());
            }
            (!others.is_empty()).then(|| line(entry.name, &others.to_string(), entry.comment))
        })
    }

    /// Replaces the value of `variable` with a line that ends in the comment `note`.
    /// After an error the file is as before.
    pub fn set(&mut self, variable: &str, value: &str, note: &str) -> Result<(), SettingError> {
        self.replace(variable, value, note, |_, _| None)
    }

    /// `rest` gives what remains of each line that sets `variable` now.
    fn replace(
        &mut self,
        variable: &str,
        value: &str,
        note: &str,
        rest: impl Fn(&Entry, &str) -> Option<String>,
    ) -> Result<(), SettingError> {
        let comment = if note.is_empty() { String::new() } else { format!("# {note}") };
        let mut new = Some(line(variable, value, &comment));
        let mut lines = Vec::new();
        for text in &self.lines {
            let entry = Entry::read(text).ok().flatten();
            match entry.filter(|entry| Some(&*entry.stem()) == variable.strip_prefix(PREFIX)) {
                Some(entry) => lines.extend(rest(&entry, text).or_else(|| new.take())),
                None => lines.push(text.clone()),
            }
        }
        lines.extend(new);
        let changed = Self { path: self.path.clone(), lines };
        changed.settings()?;
        *self = changed;
        Ok(())
    }

    /// Writes it in UTF-8. A job that starts meanwhile reads the old file or the new one.
    pub fn save(&self) -> io::Result<()> {
        sidestep_util::atomic::replace(&self.path, (self.lines.join("\n") + "\n").as_bytes())
    }
}

fn line(name: &str, value: &str, comment: &str) -> String {
    let quote = if value.contains('#') { "\"" } else { "" };
    let line = format!("{name} = {quote}{value}{quote}  {comment}");
    line.trim_end().replace(char::is_control, " ")
}
