//! Why a program did not start, in more detail than `errno` gives.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::search;

/// A shell's statuses.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The cause, and the status to exit with.
pub(super) fn explain(program: &OsStr, error: &io::Error) -> (String, u8) {
    let (path, is_path) = (Path::new(program), program.as_bytes().contains(&b'/'));
    let (cause, status) = match error.kind() {
        ErrorKind::NotFound if search::program(program).is_some() => (
            "its interpreter is missing (see its #! line, or `readelf -l` for a binary)",
            CANNOT_RUN,
        ),
        ErrorKind::NotFound | ErrorKind::NotADirectory if is_path => {
            ("there is no such file", NOT_FOUND)
        }
        // Open MPI's `mpirun` looks in the current directory, so its users expect that.
        ErrorKind::NotFound if search::is_executable(path) => (
            "it is not in PATH; for the one in this directory, write ./ before its name",
            NOT_FOUND,
        ),
        ErrorKind::NotFound | ErrorKind::NotADirectory => ("it is not in PATH", NOT_FOUND),
        ErrorKind::PermissionDenied if is_path && path.is_dir() => {
            ("it is a directory", CANNOT_RUN)
        }
        _ => return (error.to_string(), CANNOT_RUN),
    };
    (cause.into(), status)
}
