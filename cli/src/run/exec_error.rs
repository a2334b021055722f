//! Why a program did not start, in more detail than `errno` gives.

use std::ffi::OsStr;
use std::io;
use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::search;

/// A shell's statuses.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

const NO_INTERPRETER: &str =
    "its interpreter is missing (see its #! line, or `readelf -l` for a binary)";
/// Open MPI's `mpirun` looks in the current directory, so its users expect that.
const ONLY_HERE: &str =
    "it is not in PATH; for the one in this directory, write ./ before its name";

/// The cause, and the status to exit with.
pub(super) fn explain(program: &OsStr, error: &io::Error) -> (String, u8) {
    let (path, is_path) = (Path::new(program), program.as_bytes().contains(&b'/'));
    let (cause, status) = match error.kind() {
        NotFound if search::program(program).is_some() => (NO_INTERPRETER, CANNOT_RUN),
        NotFound | NotADirectory if is_path => ("there is no such file", NOT_FOUND),
        NotFound if search::is_executable(path) => (ONLY_HERE, NOT_FOUND),
        NotFound | NotADirectory => ("it is not in PATH", NOT_FOUND),
        PermissionDenied if is_path && path.is_dir() => ("it is a directory", CANNOT_RUN),
        _ => return (error.to_string(), CANNOT_RUN),
    };
    (cause.into(), status)
}
