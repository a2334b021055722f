//! `sidestep sim`: the production engine on a simulated network.

mod algorithms;
mod congestion;
mod fabric;
mod fields;
mod file;
mod named;
mod output;
mod source;
mod syntax;

use self::named::list_of_scenarios;
use crate::print::Outcome;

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

pub(crate) fn main(command: &Command) -> Outcome {
    match command {
        Command::Congestion(arguments) => congestion::main(arguments),
        Command::Algorithms(arguments) => algorithms::main(arguments),
        Command::Seed(arguments) => fabric::seed(arguments),
        Command::RunScenario(arguments) => fabric::run_scenario(arguments),
    }
}
