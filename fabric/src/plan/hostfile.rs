//! A plan, in the files that launchers read.

use std::env;
use std::ffi::OsString;

use super::place::Placed;
use crate::Fault;
use crate::names::is_plain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hostfile {
    /// `node slots=N`
    OpenMpi,
    /// `node:N`
    Mpich,
    /// One line for each rank, for `SLURM_HOSTFILE` with `--distribution=arbitrary`.
    Slurm,
}

/// Which of a node's names a launcher knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// The one that `ssh` connects to.
    Network,
    /// Its `NodeName`.
    Slurm,
}

impl Hostfile {
    /// For this launcher, if it is started from this process with these options. Inside an
    /// allocation, `mpirun` starts its daemons with `srun`.
    pub fn naming(self, options: &[OsString]) -> Naming {
        let is_allocated = env::var_os("SLURM_JOB_ID").is_some_and(|job| !job.is_empty());
        let is_through_slurm = match self {
            Self::Slurm => true,
            Self::OpenMpi => is_allocated,
            Self::Mpich => hydras_launcher(options).map_or(is_allocated, |name| name == "slurm"),
        };
        if is_through_slurm { Naming::Slurm } else { Naming::Network }
    }

    pub(super) fn entry(self, node: &Placed<'_>, naming: Naming) -> Result<String, Fault> {
        let (names, ranks) = (node.report.names(), node.ranks);
        let host = if naming == Naming::Slurm { names.in_slurm() } else { names.on_network() };
        // Launchers hand these names to `ssh` and to remote shells, and no hostfile can quote.
        if !is_plain(host) || host.len() > 253 {
            let problem = "is not a host name or IPv4 address; scan it with another --node-id";
            return Err(Fault::new("invalid_node_id", format!("{host:?} {problem}")));
        }
        Ok(match self {
            Self::OpenMpi => format!("{host} slots={ranks}\n"),
            Self::Mpich => format!("{host}:{ranks}\n"),
            Self::Slurm => format!("{host}\n").repeat(ranks),
        })
    }
}

/// What the user has told Hydra to start its proxies with.
fn hydras_launcher(options: &[OsString]) -> Option<OsString> {
    let is_choice = |option: &OsString| {
        matches!(option.to_string_lossy().trim_start_matches('-'), "launcher" | "bootstrap")
    };
    let option = options.windows(2).find(|pair| is_choice(&pair[0])).map(|pair| pair[1].clone());
    let variables = ["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"];
    option.or_else(|| variables.into_iter().find_map(env::var_os))
}
