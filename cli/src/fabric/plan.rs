//! `sidestep fabric plan`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use sidestep_fabric::{Hostfile, Plan, Spec};
use sidestep_util::warn;

use crate::print::{self, Outcome};

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if the plan is refused, and 2 if the spec is wrong.")]
pub(crate) struct Arguments {
    /// The job and the nodes' reports, in JSON
    #[arg(long, value_name = "FILE")]
    spec: PathBuf,
    /// Write a hostfile for Open MPI's `mpirun --hostfile`
    #[arg(long, value_name = "FILE")]
    openmpi_hostfile: Option<PathBuf>,
    /// Write a hostfile for MPICH's `mpiexec -machinefile`
    #[arg(long, value_name = "FILE")]
    mpich_hostfile: Option<PathBuf>,
    /// Write a SLURM_HOSTFILE for `srun --distribution=arbitrary`
    #[arg(long, value_name = "FILE")]
    slurm_hostfile: Option<PathBuf>,
}

pub(super) fn main(arguments: &Arguments) -> Outcome {
    let spec = Spec::load(&arguments.spec).map_err(print::bad_input)?;
    let plan = Plan::new(&spec);
    if let Some(refusal) = plan.refusal() {
        warn(refusal);
        return print::json(&plan, ExitCode::FAILURE);
    }
    plan.warnings.iter().for_each(|warning| warn(format_args!("warning: {warning}")));
    for (path, format) in [
        (&arguments.openmpi_hostfile, Hostfile::OpenMpi),
        (&arguments.mpich_hostfile, Hostfile::Mpich),
        (&arguments.slurm_hostfile, Hostfile::Slurm),
    ] {
        let Some(path) = path else { continue };
        let text = plan.hostfile(format, format.naming(&[])).map_err(std::io::Error::other);
        let written = text.and_then(|text| fs::write(path, text));
        written.map_err(|cause| print::failure(format_args!("cannot write {path:?}: {cause}")))?;
    }
    print::json(&plan, ExitCode::SUCCESS)
}
