//! Why a simulation gives no result.

use std::io;
use std::path::PathBuf;

use sidestep::sim::Violation;

use super::fields::FieldError;
use super::file::FileError;
use super::named::names;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("`{}` is neither a file nor a named scenario; those are {}", .0.display(), names())]
    NoScenario(PathBuf),
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, FileError),
    #[error("--set `{}`: expected FIELD=VALUE", .0.escape_debug())]
    Set(String),
    #[error(transparent)]
    Field(#[from] FieldError),
    #[error("algorithms are timed among live ranks; set `dead rank = none`")]
    DeathInSweep,
    #[error("the simulation with {0} `{1}` failed: {2}")]
    Run(&'static str, &'static str, Violation),
}
