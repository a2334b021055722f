//! Reasons to expect that a run will not do what its user hopes.
//!
//! These warn and never refuse: even a static program may only be a wrapper of the real one.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, access, getxattr};
use rustix::process::{getgid, getuid};
use sidestep::Settings;
use sidestep_util::Binary;

use crate::search;

const LAUNCHERS: [&str; 7] = ["mpirun", "mpiexec", "orterun", "prterun", "srun", "aprun", "jsrun"];
const CONTAINER_RUNTIMES: [&str; 4] = ["apptainer", "singularity", "docker", "podman"];

pub(super) fn about(program: &OsStr, settings: &Settings) -> impl Iterator<Item = String> {
    let program = search::program(program).and_then(about_program);
    program.into_iter().chain(settings.report().and_then(about_report))
}

fn about_program(path: PathBuf) -> Option<String> {
    // The stem, since Debian has mpirun.openmpi and MPICH has mpiexec.hydra.
    let stem = path.file_stem()?;
    if let Some(name) = LAUNCHERS.into_iter().find(|&name| stem == name) {
        return Some(format!(
            "{name} is a launcher, and may not preload Sidestep in ranks on other nodes; put it \
             first: {name} ... sidestep run -- PROGRAM"
        ));
    }
    if let Some(name) = CONTAINER_RUNTIMES.into_iter().find(|&name| stem == name) {
        return Some(format!(
            "{name} starts a container, which the preload may not reach; run Sidestep inside it: \
             {name} ... IMAGE sidestep run -- PROGRAM"
        ));
    }
    let mut binary = Binary::open(&path)?;
    let problem = if binary.is_static() {
        "is statically linked, so Sidestep cannot see its MPI calls; link it dynamically"
    } else if gains_privileges(&path) {
        "is set-user-ID, set-group-ID or has capabilities, so the loader ignores LD_PRELOAD; link \
         it with libsidestep_mpi.so instead"
    } else if binary.defines("MPI_Alltoall") && !binary.imports("PMPI_Alltoall") {
        "has its own MPI_Alltoall, from a static MPI, so Sidestep cannot see its calls; link that \
         dynamically"
    } else {
        return None;
    };
    Some(format!("{path:?} {problem}"))
}

fn gains_privileges(path: &Path) -> bool {
    let changes_identity = fs::metadata(path).is_ok_and(|file| {
        let mode = Mode::from_raw_mode(file.mode());
        (mode.contains(Mode::SUID) && file.uid() != getuid().as_raw())
            || (mode.contains(Mode::SGID | Mode::XGRP) && file.gid() != getgid().as_raw())
    });
    let has_capabilities = getxattr(path, "security.capability", &mut [0u8; 0]).is_ok();
    changes_identity || (has_capabilities && !getuid().is_root())
}

/// Better to hear of it now than when the job ends.
fn about_report(directory: &Path) -> Option<String> {
    let cause = fs::create_dir_all(directory)
        .and_then(|()| Ok(access(directory, Access::WRITE_OK | Access::EXEC_OK)?))
        .err()?;
    Some(format!("no report can be written in {directory:?} (SIDESTEP_REPORT): {cause}"))
}
