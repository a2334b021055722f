//! The `sidestep` command.

mod completions;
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
    Completions(completions::Arguments),
}

fn main() -> ExitCode {
    match Command::try_parse().unwrap_or_else(|error| usage::with_advice(error).exit()) {
        Command::Run(arguments) => run::main(&arguments),
        Command::Info(arguments) => info::main(&arguments),
        Command::Report(arguments) => report::main(&arguments),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Fabric(command) => fabric::main(&command),
        Command::Gpu(command) => gpu::main(&command),
        Command::Sim(command) => sim::main(&command),
        Command::Completions(arguments) => completions::main(&arguments, Command::command()),
    }
}
