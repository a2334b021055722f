//! The `sidestep` command.

mod doctor;
mod embedded;
mod fabric;
mod gpu;
mod info;
mod layout;
mod library;
mod print;
mod report;
mod run;
mod search;
mod sim;
mod usage;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Faster alltoall for unmodified MPI programs
#[derive(Parser)]
#[command(name = "sidestep", version)]
enum Command {
    /// Run one rank of an MPI program with Sidestep preloaded
    Run(run::Arguments),
    /// Show what is installed, which transports would be used, and every setting
    Info(info::Arguments),
    /// Say where a job's time went, from the reports that SIDESTEP_REPORT asked for
    Report(report::Arguments),
    /// Check this machine, or under a launcher every node, and say how to mend it
    Doctor(doctor::Arguments),
    /// Scan nodes, place ranks, and launch jobs that may not fall back to Ethernet
    #[command(subcommand)]
    Fabric(fabric::Command),
    /// Work with GPU traces
    #[command(subcommand)]
    Gpu(gpu::Command),
    /// Run Sidestep on a simulated network
    #[command(subcommand)]
    Sim(sim::Command),
    /// Print the script that completes this command in a shell
    #[command(after_help = "In ~/.bashrc:  source <(sidestep completions bash)")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let outcome =
        match Command::try_parse().unwrap_or_else(|error| usage::with_advice(error).exit()) {
            Command::Run(arguments) => return run::main(&arguments),
            Command::Info(arguments) => info::main(&arguments),
            Command::Report(arguments) => report::main(&arguments),
            Command::Doctor(arguments) => doctor::main(&arguments),
            Command::Fabric(command) => fabric::main(&command),
            Command::Gpu(command) => gpu::main(&command),
            Command::Sim(command) => sim::main(&command),
            Command::Completions { shell } => {
                // Made in memory first, as the generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Command::command(), "sidestep", &mut script);
                print::with(|out| out.write_all(&script), ExitCode::SUCCESS)
            }
        };
    outcome.unwrap_or_else(|print::Failure(problem, status)| {
        sidestep_util::warn(problem);
        status.into()
    })
}
