//! `sidestep fabric`: scan nodes, plan a job, launch it, and show its result.

mod launch;
mod plan;
pub(crate) mod probe;

use std::path::PathBuf;
use std::process::ExitCode;

use launch::StoreOption;
use sidestep_fabric::launch::rank;
use sidestep_fabric::scan::{self, Scan};
use sidestep_util::warn;

use crate::print::{self, Outcome};
use crate::run;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print this machine's RDMA ports, GPUs and interfaces, as one line of JSON
    Scan {
        /// The name by which other machines reach this one [default: its host name]
        #[arg(long, value_name = "ID", value_parser = node_id)]
        node_id: Option<String>,
    },
    /// Place a job's ranks on nodes, and print the plan without running it
    Plan(plan::Arguments),
    /// Check the nodes, run a job on them, and store its result
    Launch(Box<launch::Arguments>),
    /// Read the results of launches
    #[command(subcommand)]
    Report(ReportCommand),
    /// What a launch starts in the place of each rank
    #[command(hide = true)]
    Rank { role: String, phase: String, attempt: PathBuf },
}

#[derive(clap::Subcommand)]
pub(crate) enum ReportCommand {
    /// Print a job's result as JSON
    Show {
        /// The spec's job_id
        #[arg(long, value_name = "JOB")]
        job_id: String,
        /// Which launch of that job, from 1 [default: the latest]
        #[arg(long, value_name = "N")]
        attempt: Option<u32>,
        #[command(flatten)]
        store: StoreOption,
    },
}

fn node_id(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|id| !id.is_empty()).ok_or("it is empty")
}

pub(crate) fn main(command: &Command) -> Outcome {
    match command {
        Command::Scan { node_id } => {
            let node_id = node_id.clone().unwrap_or_else(sidestep_util::hostname);
            let Scan { report, notes } = scan::scan(&node_id);
            notes.iter().for_each(|note| warn(format_args!("{}: {note}", node_id.escape_debug())));
            print::json_line(&report, ExitCode::SUCCESS)
        }
        Command::Plan(arguments) => plan::main(arguments),
        Command::Launch(arguments) => launch::main(arguments),
        Command::Report(ReportCommand::Show { job_id, attempt, store }) => {
            let store = store.open().map_err(print::failure)?;
            let result = store.result(job_id.trim(), *attempt).map_err(print::failure)?;
            print::json(&result, ExitCode::SUCCESS)
        }
        Command::Rank { role, phase, attempt } => {
            let status = rank(role, phase, attempt, probe::join);
            Ok(status.map_or_else(|error| run::give_up([error], run::OWN_FAILURE), Into::into))
        }
    }
}
