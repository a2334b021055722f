//! Judges what `sidestep info` finds: the library, MPI, the transports and the settings.

use sidestep_fabric::Hostfile;
use sidestep_fabric::launch::Launcher;

use super::Finding;
use crate::info::{Family, Info};
use crate::search;

/// How UCX's names for transports between nodes start.
const NETWORKS: [&str; 6] = ["tcp/", "rc_", "dc_", "ud_", "srd/", "ugni_"];

pub(super) fn examine(info: &Info) -> Vec<Finding> {
    // A problem with the library is listed first.
    let (unusable, bad_settings) = info.problems.split_at(info.library.is_none().into());
    let mut findings = vec![match &info.library {
        Some(path) => Finding::ok("library", path),
        None => Finding::problem("library", &unusable[0], "install Sidestep again"),
    }];
    findings.extend(mpi(info));

    let has = |name| info.transports.iter().any(|found| found.name == name && found.available);
    findings.extend(info.transports.iter().map(|found| {
        let (name, detail) = (found.name, &found.detail);
        match name {
            "ucx" if found.available && !NETWORKS.iter().any(|kind| detail.contains(kind)) => {
                let fix = "check UCX_NET_DEVICES and UCX_TLS against `ucx_info -d`";
                Finding::warning(name, format!("{detail} has no network"), fix)
            }
            _ if found.available => Finding::ok(name, detail),
            "shm" => {
                Finding::warning(name, detail, "allow memfd_create and Unix sockets in the sandbox")
            }
            "ucx" if !has("verbs") => {
                Finding::warning(name, detail, "install UCX, to reach other nodes without RDMA")
            }
            _ => Finding::skipped(name, detail),
        }
    }));

    const FIX: &str = "correct it or unset it. `sidestep info` lists every setting";
    findings.extend(bad_settings.iter().map(|problem| Finding::problem("settings", problem, FIX)));
    findings.extend(info.warnings.iter().map(|warning| Finding::warning("settings", warning, FIX)));
    if bad_settings.is_empty() && info.warnings.is_empty() {
        findings.push(Finding::ok("settings", "every SIDESTEP_ variable is known and valid"));
    }
    findings
}

fn mpi(info: &Info) -> Vec<Finding> {
    let mut findings = Vec::from_iter(info.mpi.iter().map(|mpi| match mpi.family {
        Family::OpenMpi => Finding::ok("mpi", format!("{} has Open MPI's ABI", mpi.path)),
        Family::Mpich => Finding::ok("mpi", format!("{} has MPICH's ABI", mpi.path)),
        Family::Standard => Finding::ok("mpi", format!("{} has the standard ABI", mpi.path)),
        Family::Unknown => Finding::warning(
            "mpi",
            format!("{} has an unknown ABI, so Sidestep would pass its calls on", mpi.path),
            "build the program with Open MPI, an MPI of the MPICH family, or the standard ABI",
        ),
    }));
    if findings.is_empty() {
        return vec![Finding::warning(
            "mpi",
            "no MPI library was found",
            "for MPI programs, load your MPI's module, or add its folder to LD_LIBRARY_PATH",
        )];
    }
    // Under another MPI's launcher, each rank takes itself for the only one.
    let mpirun = search::program("mpirun".as_ref());
    let family =
        mpirun.as_ref().and_then(|path| Launcher::external(path, Vec::new()).ok()?.family());
    let (name, wanted) = match family {
        Some(Hostfile::OpenMpi) => ("Open MPI", Family::OpenMpi),
        Some(Hostfile::Mpich) => ("the MPICH family", Family::Mpich),
        Some(Hostfile::Slurm) | None => return findings,
    };
    let detail =
        format!("{} starts programs built with {name}", mpirun.unwrap_or_default().display());
    findings.push(if info.mpi.iter().any(|mpi| mpi.family == wanted) {
        Finding::ok("mpi", detail)
    } else {
        let detail = format!("{detail}, and no such library was found");
        Finding::warning("mpi", detail, "put the bin folder of your program's MPI first in PATH")
    });
    findings
}
