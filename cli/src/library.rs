//! Finds the MPI library, and tells the dynamic loader to preload it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sidestep_util::Binary;

use crate::embedded::{self, FILE_NAME};
use crate::search;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LibraryError {
    #[error("cannot look for {FILE_NAME}, as this command's own path is unknown: {0}")]
    OwnPath(io::Error),
    #[error(
        "{FILE_NAME} is in neither {0:?} nor {1:?}; `cargo build --release` builds it, and it \
         must stay beside this command or in ../lib. `cargo install --path` needs `--features embed`"
    )]
    Missing(PathBuf, PathBuf),
    #[error("cannot unpack {FILE_NAME} in {0}; set XDG_CACHE_HOME to a directory of your own")]
    NoCache(String),
    #[error("{0:?} cannot be read as a shared library; build or install it again")]
    Unreadable(PathBuf),
    #[error(
        "cannot preload {0:?}, because LD_PRELOAD has no way to quote the {1:?} in its path; \
         move Sidestep to a directory without one"
    )]
    Unspellable(PathBuf, &'static str),
}

/// A `libsidestep_mpi.so` that can be preloaded.
pub(crate) struct Library {
    directory: PathBuf,
    naming: Naming,
}

/// How `LD_PRELOAD` names the library.
enum Naming {
    FullPath,
    /// A space ends an entry of `LD_PRELOAD`, but not one of `LD_LIBRARY_PATH`.
    ThroughSearchPath,
}

impl Library {
    /// Looks beside this command, then in `../lib`, then inside this command.
    pub(crate) fn find() -> Result<Self, LibraryError> {
        let mut beside = env::current_exe().map_err(LibraryError::OwnPath)?;
        beside.pop();
        let installed = beside.parent().unwrap_or(&beside).join("lib");
        let found = [&beside, &installed].into_iter().find(|d| d.join(FILE_NAME).exists());
        match found {
            Some(directory) => Self::inside(directory),
            None if embedded::LIBRARY.is_empty() => Err(LibraryError::Missing(beside, installed)),
            None => Self::unpack(),
        }
    }

    fn unpack() -> Result<Self, LibraryError> {
        let mut failures = Vec::new();
        for cache in embedded::caches() {
            let unpacked = embedded::unpack(embedded::LIBRARY, &cache);
            match unpacked.and_then(|it| Self::inside(&it).map_err(io::Error::other)) {
                Ok(library) => return Ok(library),
                Err(cause) => failures.push(format!("{cache:?} ({cause})")),
            }
        }
        Err(LibraryError::NoCache(failures.join(" or ")))
    }

    fn inside(directory: &Path) -> Result<Self, LibraryError> {
        let path = directory.join(FILE_NAME);
        if Binary::open(&path).is_none() {
            return Err(LibraryError::Unreadable(path));
        }
        let naming = naming(directory).map_err(|text| LibraryError::Unspellable(path, text))?;
        Ok(Self { directory: directory.into(), naming })
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.directory.join(FILE_NAME)
    }

    /// The variables to set, given this process's own.
    pub(crate) fn loader_variables(&self) -> Vec<(&'static str, OsString)> {
        match self.naming {
            Naming::FullPath => vec![("LD_PRELOAD", preload_list(self.path().as_os_str()))],
            Naming::ThroughSearchPath => {
                let mut directories = self.directory.clone().into_os_string();
                // An empty entry would mean the current directory.
                if let Some(others) = env::var_os("LD_LIBRARY_PATH").filter(|d| !d.is_empty()) {
                    directories.extend([":".as_ref(), others.as_os_str()]);
                }
                let preload = preload_list(FILE_NAME.as_ref());
                vec![("LD_PRELOAD", preload), ("LD_LIBRARY_PATH", directories)]
            }
        }
    }
}

/// Fails with the text that the loader would misread.
fn naming(directory: &Path) -> Result<Naming, &'static str> {
    let text = directory.to_string_lossy();
    let misread = [":", "$ORIGIN", "$LIB", "$PLATFORM", "${"];
    if let Some(found) = misread.into_iter().find(|special| text.contains(special)) {
        return Err(found);
    }
    if !text.contains(' ') {
        return Ok(Naming::FullPath);
    }
    // On the search path, other libraries would replace those that the program means to load.
    let is_foreign = |name: String| name.contains(".so") && !name.contains("sidestep");
    if text.contains(';') || search::file_names(directory).any(is_foreign) {
        return Err(" ");
    }
    Ok(Naming::ThroughSearchPath)
}

/// Puts `ours` as early as it can be, where it can tell the program's `PMPI_` calls from a profiler's.
/// AddressSanitizer wants to stay ahead, and so must a tool that looks for the next library itself.
fn preload_list(ours: &OsStr) -> OsString {
    let existing = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = existing.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    let is_named = |entry: &OsStr, prefix: &str| {
        Path::new(entry).file_name().is_some_and(|n| n.as_bytes().starts_with(prefix.as_bytes()))
    };
    // A second copy of ours would take the calls that the first passes on.
    let mut list: Vec<_> = entries.filter(|e| !e.is_empty() && !is_named(e, FILE_NAME)).collect();
    let is_sanitizer = |entry| is_named(entry, "libasan") || is_named(entry, "libclang_rt.asan");
    let last_ahead = list.iter().rposition(|entry| is_sanitizer(entry) || calls_the_next(entry));
    list.insert(last_ahead.map_or(0, |last| last + 1), ours);
    list.join(":".as_ref())
}

/// Whether a preloaded library wraps alltoall without linking to its `PMPI_` name.
fn calls_the_next(entry: &OsStr) -> bool {
    // As for the loader, only a name with a slash is a path.
    let is_path = entry.as_bytes().contains(&b'/');
    let places =
        if is_path { vec![PathBuf::new()] } else { search::directories("LD_LIBRARY_PATH") };
    places.iter().find_map(|it| Binary::open(&it.join(entry))).is_some_and(|mut tool| {
        let mut names = ["MPI_Alltoall", "MPI_Alltoallv", "MPI_Alltoallw"].into_iter();
        names.any(|name| tool.exports(name) && !tool.imports(&format!("P{name}")))
    })
}
