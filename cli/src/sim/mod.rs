//! `sidestep sim`: the production engine on a simulated network.

mod algorithms;
mod congestion;
mod error;
mod fabric;
mod fields;
mod file;
mod named;
mod source;
mod syntax;
mod terminal;

use std::process::ExitCode;

use self::error::Error;
use self::named::list_of_scenarios;
use crate::print;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time alltoall in each flow mode, against the least time that the links allow
    #[command(after_help = list_of_scenarios())]
    Congestion(Box<congestion::Arguments>),
    /// Time each algorithm at each block size, beside the automatic choice
    #[command(after_help = list_of_scenarios())]
    Algorithms(Box<algorithms::Arguments>),
    /// Print the reports of made-up nodes, for `sidestep fabric plan`
    Seed(fabric::Seed),
    /// Plan and launch on made-up nodes, with injected faults
    RunScenario(fabric::RunScenario),
}

pub(crate) fn main(command: &Command) -> ExitCode {
    let text = match command {
        Command::Congestion(arguments) => congestion::main(arguments),
        Command::Algorithms(arguments) => algorithms::main(arguments),
        Command::Seed(arguments) => return fabric::seed(arguments),
        Command::RunScenario(arguments) => return fabric::run_scenario(arguments),
    };
    match text {
        Ok(text) => print::line(text.trim_end(), ExitCode::SUCCESS),
        Err(error @ Error::Run(..)) => {
            sidestep_util::warn(error);
            ExitCode::FAILURE
        }
        Err(error) => print::bad_input(error),
    }
}
