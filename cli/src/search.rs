//! Looks along search paths.

use std::path::Path;

pub(crate) use sidestep_util::search::{directories, is_executable, program};

/// The names in a directory; none if it cannot be read.
pub(crate) fn file_names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
