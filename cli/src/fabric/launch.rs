//! `sidestep fabric launch`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use sidestep_fabric::launch::{Launcher, Options, Store, launch};
use sidestep_fabric::{Spec, Status, sim};
use sidestep_util::{address, warn};

use crate::library::Library;
use crate::print::{self, Outcome};
use crate::search;

/// As in `timeout`.
const TIMED_OUT: u8 = 124;

#[derive(clap::Args)]
#[command(after_help = "\
The exit status is 0 if the job succeeded, 1 if it was refused or failed, 124 if it ran out of
time, and 2 if the spec or the command line is wrong.")]
pub(crate) struct Arguments {
    /// The job and the nodes' reports, in JSON
    #[arg(long, value_name = "FILE")]
    spec: PathBuf,
    /// An mpirun or srun, by name or path, or `torchrun` for that style [default: mpirun]
    #[arg(long, value_name = "PROGRAM")]
    launcher: Option<OsString>,
    /// Pass an argument to mpirun or srun; may be repeated
    #[arg(long, value_name = "ARGUMENT", allow_hyphen_values = true)]
    launcher_arg: Vec<OsString>,
    /// The SHA-256 digests of the programs that may run [default: ~/.config/sidestep/allowlist]
    #[arg(long, value_name = "FILE")]
    allowlist: Option<PathBuf>,
    #[command(flatten)]
    store: StoreOption,
    /// Print the result as JSON, and send the job's own output to stderr
    #[arg(long)]
    json: bool,
    /// The program and its arguments, in place of the spec's entrypoint
    #[arg(last = true, value_name = "PROGRAM")]
    command: Vec<String>,
    #[command(flatten)]
    torchrun: Torchrun,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "In torchrun's style, run once on each node")]
struct Torchrun {
    /// Must be the spec's nnodes
    #[arg(long, value_name = "N")]
    nnodes: Option<usize>,
    /// Must be the spec's nproc_per_node
    #[arg(long = "nproc_per_node", alias = "nproc-per-node", value_name = "N")]
    nproc_per_node: Option<usize>,
    /// This node's place in the plan, from 0 [default: found by its host name]
    #[arg(long = "node_rank", alias = "node-rank", value_name = "N")]
    node_rank: Option<usize>,
    /// Where the other nodes reach node 0
    #[arg(long = "rdzv_endpoint", alias = "rdzv-endpoint", value_name = "HOST:PORT")]
    #[arg(value_parser = endpoint)]
    rdzv_endpoint: Option<(String, Option<u16>)>,
}

fn endpoint(text: &str) -> Result<(String, Option<u16>), &'static str> {
    let found = address::host_and_port(text.trim()).map(|(host, port)| (host.into(), port));
    found.ok_or("expected HOST or HOST:PORT, with an IPv6 address in [ ]")
}

#[derive(clap::Args)]
pub(crate) struct StoreOption {
    /// The folder of results, which all nodes must share [default: ~/.local/state/sidestep/jobs]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
}

impl StoreOption {
    pub(super) fn open(&self) -> Result<Store, String> {
        let usual =
            || search::user_folder("XDG_STATE_HOME", ".local/state").map(|it| it.join("jobs"));
        self.store.clone().map_or_else(usual, Ok).map(Store)
    }
}

pub(super) fn main(arguments: &Arguments) -> Outcome {
    let (spec, options) = arguments.prepare().map_err(print::bad_input)?;
    for (name, _) in env::vars_os().filter(|(name, _)| sim::is_inject(&name.to_string_lossy())) {
        warn(format_args!("warning: {name:?} is only for `sidestep sim`, and is ignored"));
    }
    let Some(outcome) = launch(&spec, &options).map_err(print::failure)? else {
        warn("the plan puts no rank on this node");
        return Ok(ExitCode::SUCCESS);
    };
    outcome.warnings().for_each(|warning| warn(format_args!("warning: {warning}")));
    warn(&outcome);
    let status = match outcome.status() {
        Status::Succeeded => ExitCode::SUCCESS,
        Status::Failed => ExitCode::FAILURE,
        Status::Timeout => TIMED_OUT.into(),
    };
    if arguments.json { print::json(&outcome, status) } else { Ok(status) }
}

impl Arguments {
    fn prepare(&self) -> Result<(Spec, Options), Box<dyn std::error::Error>> {
        let spec = Spec::load(&self.spec)?;
        let command = if self.command.is_empty() { &spec.entrypoint } else { &self.command };
        let (program, arguments) = command
            .split_first()
            .ok_or("name the program after --, or in the spec's entrypoint")?;
        Library::find()?;
        let usual_allowlist =
            || search::user_folder("XDG_CONFIG_HOME", ".config").map(|it| it.join("allowlist"));
        let options = Options {
            launcher: self.launcher()?,
            store: self.store.open()?,
            allowlist: self.allowlist.clone().map_or_else(usual_allowlist, Ok)?,
            program: find(program.into())?,
            arguments: arguments.into(),
            keeps_stdout_free: self.json,
        };
        Ok((spec, options))
    }

    fn launcher(&self) -> Result<Launcher, String> {
        let has_torchrun_options = self.torchrun != Torchrun::default();
        let usual = if has_torchrun_options { "torchrun" } else { "mpirun" };
        let name = self.launcher.clone().unwrap_or_else(|| usual.into());
        if name == "torchrun" && self.launcher_arg.is_empty() {
            let Torchrun { nnodes, nproc_per_node, node_rank, .. } = self.torchrun;
            let endpoint = self.torchrun.rdzv_endpoint.clone();
            return Ok(Launcher::Torchrun { nnodes, nproc_per_node, node_rank, endpoint });
        } else if name == "torchrun" || has_torchrun_options {
            return Err(
                "torchrun's options go with neither another --launcher nor --launcher-arg".into()
            );
        }
        let path = find(name)?;
        Launcher::external(&path, self.launcher_arg.clone())
            .map_err(|cause| format!("cannot launch with {path:?}: {cause}"))
    }
}

fn find(name: OsString) -> Result<PathBuf, String> {
    search::program(&name).ok_or_else(|| {
        format!("{name:?} is not a program in PATH, nor the path of one, such as ./app")
    })
}
