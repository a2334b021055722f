//! `sidestep sim`: the production engine on a simulated network.

mod algorithms;
mod congestion;
mod fabric;
mod fields;
mod file;
mod named;
mod source;
mod terminal;
mod units;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use sidestep::raw::sim::Violation;

use self::fields::FieldError;
use self::file::FileError;
use self::named::{list_of_scenarios, names};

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

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("`{}` is neither a file nor a named scenario; those are {}", .0.display(), names())]
    NoScenario(PathBuf),
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("{} is longer than any scenario file", .0.display())]
    TooLong(PathBuf),
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, FileError),
    #[error("--set `{}`: expected FIELD=VALUE", .0.escape_debug())]
    Set(String),
    #[error(transparent)]
    Field(#[from] FieldError),
    #[error("algorithms are timed among live ranks; set `dead rank = none`")]
    DeathInSweep,
    #[error("the simulation with {0} `{1}` failed: {2}")]
    Run(&'static str, &'static str, Violation),
    #[error("cannot write the result: {0}")]
    Output(io::Error),
}

pub(crate) fn main(command: &Command) -> ExitCode {
    let text = match command {
        Command::Congestion(arguments) => congestion::main(arguments),
        Command::Algorithms(arguments) => algorithms::main(arguments),
        Command::Seed(arguments) => return fabric::seed(arguments),
        Command::RunScenario(arguments) => return fabric::run_scenario(arguments),
    };
    match text.and_then(|text| io::stdout().write_all(text.as_bytes()).map_err(Error::Output)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Output(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            crate::warn(&error);
            ExitCode::from(if matches!(error, Error::Run(..) | Error::Output(_)) { 1 } else { 2 })
        }
    }
}
