//! Why a program did not start, in more detail than `errno` gives.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::search;

#[derive(Debug, thiserror::Error)]
#[error("cannot run {program:?}: {cause}")]
pub(super) struct ExecError {
    program: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("there is no such file")]
    NoSuchFile,
    #[error("it is not in PATH")]
    NotInPath,
    /// Open MPI's `mpirun` looks in the current directory, so its users expect that.
    #[error("it is not in PATH; for the one in this directory, write ./ before its name")]
    OnlyHere,
    #[error("its interpreter is missing (see its #! line, or `readelf -l` for a binary)")]
    NoInterpreter,
    #[error("it is a directory")]
    Directory,
    #[error("{0}")]
    System(io::Error),
}

impl ExecError {
    pub(super) fn explain(program: &OsStr, error: io::Error) -> Self {
        let path = Path::new(program);
        let is_path = program.as_bytes().contains(&b'/');
        let cause = match error.kind() {
            ErrorKind::NotFound if search::program(program).is_some() => Cause::NoInterpreter,
            ErrorKind::NotFound | ErrorKind::NotADirectory if is_path => Cause::NoSuchFile,
            ErrorKind::NotFound if search::is_executable(path) => Cause::OnlyHere,
            ErrorKind::NotFound | ErrorKind::NotADirectory => Cause::NotInPath,
            ErrorKind::PermissionDenied if is_path && path.is_dir() => Cause::Directory,
            _ => Cause::System(error),
        };
        Self { program: path.into(), cause }
    }

    /// The shell's convention.
    pub(super) fn status(&self) -> u8 {
        match self.cause {
            Cause::NoSuchFile | Cause::NotInPath | Cause::OnlyHere => 127,
            Cause::NoInterpreter | Cause::Directory | Cause::System(_) => 126,
        }
    }
}
