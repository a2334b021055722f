//! The settings file: what it says before the measuring, and what changes in it afterwards.

use std::io::Write;
use std::ops::RangeInclusive;
use std::path::Path;
use std::{env, fs};

use sidestep::raw::{Choice, Environment, Origin, SettingsFile, Shape};
use sidestep::{Algorithm, CmaMode, SizeRules};
use sidestep_util::text;

use super::{Candidate, ranges};
use crate::destination::{self, Unwritable};
use crate::failure::{Failure, Refusal, warn};
use crate::job::{Job, Stop};

const CONFIG: &str = "SIDESTEP_CONFIG";
const BY_SIZE: &str = "SIDESTEP_BY_SIZE";
const CMA: &str = "SIDESTEP_CMA";

/// Collective. The settings of a job that loads `path`, which are those to measure under.
pub(crate) fn environment(job: &Job, path: &Path) -> Result<Environment, Stop> {
    let writes = job.rank() == 0;
    job.agree(if writes { check(path) } else { Ok(()) })?;
    let loaded = if job.any(writes && path.exists()) { path.as_os_str() } else { "".as_ref() };
    let overrides = [(CONFIG.as_ref(), loaded), (BY_SIZE.as_ref(), "".as_ref())];
    let mut found = Environment::read_with(&overrides).expect("both are settings");
    if writes {
        warn_of_what_is_ignored(&found, path);
    }
    // Many teams would write the same reports and traces.
    let plain = found.settings.into_builder().algorithm(Algorithm::Auto).report(None).trace(None);
    found.settings = job.agree(plain.build().map_err(Refusal::Setting))?;
    Ok(found)
}

fn check(path: &Path) -> Result<(), Refusal> {
    destination::check(path).map_err(Refusal::Unwritable)?;
    SettingsFile::open_or_new(path).map(drop).map_err(Refusal::Setting)
}

fn warn_of_what_is_ignored(found: &Environment, path: &Path) {
    let actual = Environment::read();
    let place = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    if let Some(other) = actual.settings.config().filter(|&other| place(other) != place(path)) {
        warn(format_args!(
            "warning: {CONFIG} names {other:?}, which is ignored in tuning {path:?}"
        ));
    }
    if env::var_os(BY_SIZE).is_some_and(|value| !value.is_empty()) {
        warn(format_args!("warning: the file's rules will not apply while {BY_SIZE} is set"));
    }
    if found.settings.algorithm() != Algorithm::Auto {
        warn("warning: the file's rules will not apply until SIDESTEP_ALGORITHM is auto");
    }
}

/// Who has set `SIDESTEP_CMA`. A file has one value of it for all shapes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cma {
    Unset,
    /// An earlier tuning of this shape.
    Tuned,
    /// The user, or the tuning of another shape, whose rules rest on it.
    Given,
}

impl Cma {
    pub(super) fn standing(environment: &Environment, path: &Path, shape: Shape) -> Self {
        let has_note = |number| {
            let text = text::decode(&fs::read(path).unwrap_or_default());
            text.lines().nth(number - 1).is_some_and(|line| line.ends_with(&cma_note(shape)))
        };
        match environment.origin(CMA) {
            None => Self::Unset,
            Some(Origin::Line(number)) if has_note(number) => Self::Tuned,
            Some(_) => Self::Given,
        }
    }
}

fn cma_note(shape: Shape) -> String {
    format!("tuned for {shape}")
}

pub(super) struct Findings {
    /// Ranks and nodes.
    pub(super) shape: (usize, usize),
    /// The sizes that were measured. `None` is the default.
    pub(super) choices: Vec<(RangeInclusive<usize>, Option<Choice>)>,
    pub(super) cma: Option<CmaMode>,
}

impl Findings {
    /// Reads the file afresh, as a job of another shape may have been tuned meanwhile.
    pub(super) fn save(
        &self,
        path: &Path,
        title: &str,
        out: &mut impl Write,
    ) -> Result<(), Failure> {
        let mut file = SettingsFile::open_or_new(path)?;
        let before = self.rules_in(&file)?;
        let (ranks, nodes) = self.shape;
        let rules = self.choices.iter().fold(before.for_shape(ranks, nodes), ranges::overlaid);
        let shape = Shape::Exactly { ranks, nodes };
        file.set_rules(shape, &rules, &format!("tuned: {title}"))?;
        let after = self.rules_in(&file)?;
        writeln!(out, "Rules before: {before}\nRules now:    {after}")?;
        if let Some(mode) = self.cma.map(Candidate::Cma) {
            file.set(CMA, &mode.to_string(), &cma_note(shape))?;
            writeln!(out, "{CMA} is now {mode}.")?;
        }
        file.save().map_err(|cause| Unwritable(path.into(), cause))?;
        Ok(writeln!(out, "Saved. To use it, set {CONFIG} to {:?}.", path.canonicalize()?)?)
    }

    /// The rules for just this shape.
    fn rules_in(&self, file: &SettingsFile) -> Result<SizeRules, Failure> {
        let (ranks, nodes) = self.shape;
        let mut all = file.settings()?.by_size().clone();
        all.remove(Shape::Any);
        let mut own = SizeRules::default();
        for rule in all.for_shape(ranks, nodes) {
            own.add(Shape::Exactly { ranks, nodes }, rule).expect("they were valid together");
        }
        Ok(own)
    }
}
