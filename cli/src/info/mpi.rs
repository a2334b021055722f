//! Finds the MPI libraries on this machine, without loading or running any.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use serde::Serialize;
use sidestep_util::Binary;

use crate::search;

#[derive(Serialize)]
pub(crate) struct Installed {
    pub(crate) path: String,
    pub(crate) family: Family,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Family {
    OpenMpi,
    Mpich,
    Standard,
    Unknown,
}

/// Those of the user's environment come first.
pub(super) fn find() -> Vec<Installed> {
    let directories = directories();
    let files = directories.iter().flat_map(|directory| {
        let is_candidate = |name: &String| name.starts_with("libmpi") && name.contains(".so");
        let names: BTreeSet<_> = search::file_names(directory).filter(is_candidate).collect();
        names.into_iter().filter_map(|name| directory.join(name).canonicalize().ok())
    });
    let mut seen = BTreeSet::new();
    files.filter(|path| seen.insert(path.clone())).filter_map(|path| identify(&path)).collect()
}

fn directories() -> Vec<PathBuf> {
    let has_launcher =
        |bin: &PathBuf| ["mpirun", "mpiexec"].iter().any(|name| bin.join(name).exists());
    let prefixes =
        search::directories("PATH").into_iter().filter(has_launcher).map(|bin| bin.join(".."));
    let system =
        ["/usr/local", "/usr", "/usr/lib64/openmpi", "/usr/lib64/mpich"].map(PathBuf::from);
    let multiarch = format!("lib/{ARCH}-linux-gnu");
    let below = |prefix: PathBuf| ["lib", "lib64", &multiarch].map(|lib| prefix.join(lib));
    let mut directories = search::directories("LD_LIBRARY_PATH");
    directories.extend(prefixes.chain(system).flat_map(below));
    directories
}

/// By its symbols, as vendors rename the file. `None` for a binding or a tool.
fn identify(path: &Path) -> Option<Installed> {
    let mut library = Binary::open(path)?;
    if !library.exports("PMPI_Alltoall") {
        return None;
    }
    // The standard fixes that name, and Open MPI 6 keeps its objects in a second library.
    let is_second = |name: &String| name.starts_with("libopen_mpi.");
    let family = if path.file_name()?.as_encoded_bytes().starts_with(b"libmpi_abi.") {
        Family::Standard
    } else if library.exports("ompi_mpi_comm_world") {
        Family::OpenMpi
    } else if library.exports("MPIR_Dup_fn") {
        Family::Mpich
    } else if library.needs().is_some_and(|names| names.iter().any(is_second)) {
        Family::OpenMpi
    } else {
        Family::Unknown
    };
    Some(Installed { path: path.display().to_string(), family })
}
