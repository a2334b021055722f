//! Files that are written at the end, whole or not at all, and so must be tried at the start.

use std::io;
use std::path::{Path, PathBuf};

use sidestep_util::atomic;

#[derive(Debug, thiserror::Error)]
#[error("cannot write {0:?}: {1}")]
pub(crate) struct Unwritable(pub(crate) PathBuf, pub(crate) io::Error);

/// Leaves the file as it was, or absent.
pub(crate) fn check(path: &Path) -> Result<(), Unwritable> {
    atomic::check_replaceable(path).map_err(|cause| Unwritable(path.into(), cause))
}

pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<(), Unwritable> {
    atomic::replace(path, bytes).map_err(|cause| Unwritable(path.into(), cause))
}
