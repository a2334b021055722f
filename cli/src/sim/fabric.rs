//! `sidestep sim seed` and `sidestep sim run-scenario`: made-up nodes and launches.

use std::process::ExitCode;

use clap::value_parser;
use sidestep_fabric::sim::{self, Injects, Inventory};

use crate::print::{self, Outcome};

#[derive(clap::Args)]
pub(crate) struct Seed {
    /// One seed gives one inventory [default: SIDESTEP_SIM_SEED, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many nodes
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=100_000))]
    nodes: u32,
    /// How many GPUs each has
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(0..=16))]
    gpus_per_node: u8,
}

#[derive(clap::Args)]
#[command(after_help = "\
These variables, which may also start with HYPER_SIM_, apply to the step `launch`:
  SIDESTEP_SIM_INVENTORY_SPOOF, SIDESTEP_SIM_ETH_FALLBACK, SIDESTEP_SIM_LAUNCH_FAIL,
  SIDESTEP_SIM_LAUNCH_TIMEOUT, SIDESTEP_SIM_LAUNCH_INJECT_SLEEP_S
and these to every step: SIDESTEP_SIM_HONESTY_LEVEL, SIDESTEP_SIM_SEED

The exit status is 1 if a step fails, as `launch` does with a fault injected.")]
pub(crate) struct RunScenario {
    /// The scenario
    #[arg(long, ignore_case = true)]
    name: Name,
    /// Print JSON, with each step's plan or result
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    /// Pack, spread, a launch, and three faults that must be caught
    Nccl,
}

pub(super) fn seed(&Seed { seed, nodes, gpus_per_node }: &Seed) -> Outcome {
    let seed = seed.map_or_else(|| Injects::from_env().map(|injects| injects.seed), Ok);
    let seed = seed.map_err(print::bad_input)?;
    print::json(&Inventory::new(seed, nodes as usize, gpus_per_node.into()), ExitCode::SUCCESS)
}

pub(super) fn run_scenario(&RunScenario { name: Name::Nccl, json }: &RunScenario) -> Outcome {
    let scenario = sim::nccl(&Injects::from_env().map_err(print::bad_input)?);
    let status = print::status(scenario.ok);
    if json { print::json(&scenario, status) } else { print::line(&scenario, status) }
}
