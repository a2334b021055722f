//! Finds programs, and the user's folders.

use std::env;
use std::path::{Path, PathBuf};

pub(crate) use sidestep_util::search::{directories, is_executable, program};

/// The names in a directory; none if it cannot be read.
pub(crate) fn file_names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// Sidestep's part of one of the user's XDG folders, which is never below the working directory.
pub(crate) fn user_folder(variable: &str, below_home: &str) -> Result<PathBuf, String> {
    let chosen = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = || Some(env::home_dir().filter(|home| home.is_absolute())?.join(below_home));
    let homeless = || format!("there is no home directory; set {variable} to an absolute path");
    Ok(chosen.or_else(usual).ok_or_else(homeless)?.join("sidestep"))
}
