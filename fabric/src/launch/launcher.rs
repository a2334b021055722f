//! The command lines that start the ranks.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use super::phase::{Phase, Role, own_command};
use super::store::Attempt;
use crate::names::Here;
use crate::{Fault, Hostfile, Naming, Plan, Report};

#[derive(Clone, Debug)]
pub enum Launcher {
    /// An `mpirun` or `srun` starts them all.
    External { program: PathBuf, family: Hostfile, options: Vec<OsString> },
    /// The launch is run on every node, and starts that node's ranks with torchrun's variables.
    Torchrun {
        /// If given, it must be the spec's.
        nnodes: Option<usize>,
        /// If given, it must be the spec's.
        nproc_per_node: Option<usize>,
        /// This node's place in the plan. By default it is found by the host name.
        node_rank: Option<usize>,
        /// The host, and perhaps the port, where rank 0 is reached.
        endpoint: Option<(String, Option<u16>)>,
    },
}

impl Launcher {
    /// Asks `program` what it is. It will get `options` before any other argument.
    pub fn external(program: &Path, options: Vec<OsString>) -> io::Result<Self> {
        let answer = Command::new(program).arg("--version").stdin(Stdio::null()).output()?;
        let answer = String::from_utf8_lossy(&[answer.stdout, answer.stderr].concat()).into_owned();
        let families = [
            ("Open MPI", Hostfile::OpenMpi),
            ("OpenRTE", Hostfile::OpenMpi),
            ("HYDRA", Hostfile::Mpich),
            ("Intel(R) MPI", Hostfile::Mpich),
            ("slurm", Hostfile::Slurm),
        ];
        let found = families.into_iter().find(|(mark, _)| answer.contains(mark));
        let unknown = || io::Error::other("its --version is not Open MPI's, Hydra's or Slurm's");
        let (_, family) = found.ok_or_else(unknown)?;
        Ok(Self::External { program: program.into(), family, options })
    }

    pub fn family(&self) -> Option<Hostfile> {
        if let Self::External { family, .. } = self { Some(*family) } else { None }
    }

    pub(super) fn rank_variable(&self) -> &'static str {
        match self.family() {
            Some(Hostfile::OpenMpi) => "OMPI_COMM_WORLD_RANK",
            Some(Hostfile::Mpich) => "PMI_RANK",
            Some(Hostfile::Slurm) => "SLURM_PROCID",
            None => "RANK",
        }
    }

    /// Which of the launch's processes this is. Number 0 leads, and under `mpirun` is alone.
    pub(super) fn node_rank(&self, plan: &Plan<'_>) -> Result<usize, Fault> {
        let &Self::Torchrun { nnodes, nproc_per_node, node_rank, .. } = self else { return Ok(0) };
        let spec = plan.spec();
        let fault = |reason| Err(Fault::new("plan_mismatch", reason));
        for (name, given, planned) in [
            ("nnodes", nnodes, spec.nnodes),
            ("nproc_per_node", nproc_per_node, spec.nproc_per_node),
        ] {
            if let Some(given) = given.filter(|given| *given != planned) {
                return fault(format!("--{name} is {given}, and the spec's is {planned}"));
            }
        }
        let (here, used) = (Here::find(), plan.nodes().len());
        let is_here = |report: &Report| report.names().include(&here);
        // Containers may share a host name.
        let planned: Vec<_> = (0..used).filter(|&at| is_here(plan.nodes()[at].report)).collect();
        let is_left_out = spec.node_reports.iter().filter(|it| is_here(it)).count() > planned.len();
        let host = &here.host;
        match (node_rank, &planned[..]) {
            (Some(given), _) if given >= spec.nnodes => {
                fault(format!("--node_rank is {given}, and nnodes is {}", spec.nnodes))
            }
            (Some(given), _) if planned.contains(&given) || is_left_out && given >= used => {
                Ok(given)
            }
            (Some(given), [planned, ..]) => {
                fault(format!("--node_rank is {given}, but {host:?} is node {planned} of the plan"))
            }
            (Some(given), []) if is_left_out => {
                fault(format!("--node_rank is {given}, but the plan leaves out {host:?}"))
            }
            (Some(rank), []) | (None, &[rank]) => Ok(rank),
            (None, []) if is_left_out => Ok(used),
            (None, []) if used <= 1 => Ok(0),
            (None, _) => {
                fault(format!("not exactly one node is called {host:?}; give --node_rank"))
            }
        }
    }

    /// Fails if the nodes cannot be named to the launcher.
    pub(super) fn hostfile(&self, plan: &Plan<'_>) -> Result<String, Fault> {
        let Self::External { family, options, .. } = self else {
            return Ok(String::new());
        };
        let naming = family.naming(options);
        if *family != Hostfile::OpenMpi {
            return plan.hostfile(*family, naming);
        }
        // Only its sequential mapper, which reads a line for each rank, makes Open MPI keep the
        // order of the nodes inside an allocation.
        Ok(without_loopback(&plan.hostfile(Hostfile::Slurm, naming)?))
    }

    /// The processes that launch number `node_rank` starts for a phase.
    pub(super) fn commands(
        &self,
        plan: &Plan<'_>,
        node_rank: usize,
        phase: Phase,
        attempt: &Attempt,
    ) -> io::Result<Vec<Command>> {
        let rank = || own_command(Role::Guard, phase, attempt);
        let Self::External { program, family, options } = self else {
            let first: usize = plan.nodes()[..node_rank].iter().map(|node| node.ranks).sum();
            let numbered = |number: usize| {
                let mut command = rank()?;
                command.env(self.rank_variable(), number.to_string());
                Ok(command)
            };
            return (first..first + plan.nodes()[node_rank].ranks).map(numbered).collect();
        };
        let hostfile = attempt.0.join("hostfile");
        fs::write(&hostfile, self.hostfile(plan).map_err(io::Error::other)?)?;
        let (mut command, ranks) = (Command::new(program), plan.spec().world_size.to_string());
        command.args(options);
        if *family == Hostfile::Mpich && family.naming(options) == Naming::Slurm {
            keep_hydras_order(&mut command);
        }
        match family {
            Hostfile::OpenMpi => command.args(["--map-by", "seq", "--hostfile"]).arg(hostfile),
            // Intel MPI takes only the hosts from `-f`, and not how many ranks each gets.
            Hostfile::Mpich => command.arg("-machinefile").arg(hostfile),
            Hostfile::Slurm => command.env("SLURM_HOSTFILE", hostfile).args([
                "--distribution=arbitrary",
                "--kill-on-bad-exit=1",
                "--export=ALL",
            ]),
        };
        let rank = rank()?;
        command.args(["-n", &ranks]).arg(rank.get_program()).args(rank.get_args());
        Ok(vec![command])
    }
}

/// Hydra starts a proxy on each node with `srun`, and numbers them by `SLURM_NODEID`, which follows
/// Slurm's order of the nodes. Only the tasks' numbers can be made to follow the hostfile's.
fn keep_hydras_order(mpiexec: &mut Command) {
    const FOR_SRUN: &str = "HYDRA_LAUNCHER_EXTRA_ARGS";
    let mut words = env::var_os(FOR_SRUN).unwrap_or_default();
    mpiexec.args(["-genv", FOR_SRUN]).arg(&words);
    words.push(" --distribution=arbitrary env -SSLURM_NODEID=${SLURM_PROCID}");
    mpiexec.env(FOR_SRUN, words);
}

/// Open MPI's sequential mapper knows this machine only by its host name.
fn without_loopback(hostfile: &str) -> String {
    let own = sidestep_util::hostname();
    let is_own =
        |id: &str| id == "localhost" || id.parse().is_ok_and(|ip: Ipv4Addr| ip.is_loopback());
    hostfile.lines().flat_map(|id| [if is_own(id) { &own } else { id }, "\n"]).collect()
}

#[test]
fn open_mpi_is_given_this_machines_name_for_loopback() {
    let own = sidestep_util::hostname();
    assert_eq!(
        without_loopback("localhost\n127.0.0.1\nlocalhost2\n10.0.0.1\n"),
        format!("{own}\n{own}\nlocalhost2\n10.0.0.1\n")
    );
}
