//! `sidestep sim congestion`: one scenario in each flow mode.

mod output;

use std::path::PathBuf;

use sidestep::FlowMode;
use sidestep::sim::{Scenario, Violation, measure};

use self::output::Row;
use super::error::Error;
use super::fields::{self, FieldError};
use super::terminal::progress_bar;
use super::{file, source};

const PROGRESS_STEPS: u64 = 1000;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// One of the scenarios below, or a scenario file
    #[arg(default_value = "incast")]
    scenario: PathBuf,
    /// How many ranks, up to 1024
    #[arg(long, value_name = "N")]
    ranks: Option<String>,
    /// The rate of a switch port, such as 200Mbit/s or 400G
    #[arg(long)]
    rate: Option<String>,
    /// What a switch port holds, such as 64k
    #[arg(long, value_name = "SIZE")]
    queue: Option<String>,
    /// The bytes from each rank to each other, such as 1MiB
    #[arg(long, value_name = "SIZE")]
    block: Option<String>,
    /// How many calls are timed
    #[arg(long, value_name = "N")]
    calls: Option<String>,
    /// Decides all chance: one seed gives one result
    #[arg(long, value_name = "N")]
    seed: Option<String>,
    /// Change any field that --show lists; may be repeated
    #[arg(long, value_name = "FIELD=VALUE")]
    set: Vec<String>,
    /// The flow modes to compare
    #[arg(long, value_name = "MODES", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "off,tokens,rtt")]
    flow: Vec<Flow>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Print the scenario as a file, and do not run it
    #[arg(long, conflicts_with = "json")]
    show: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Flow {
    Off,
    Tokens,
    Rtt,
}

pub(super) fn main(arguments: &Arguments) -> Result<String, Error> {
    let flags = [
        ("ranks", &arguments.ranks),
        ("rate", &arguments.rate),
        ("queue", &arguments.queue),
        ("block", &arguments.block),
        ("calls", &arguments.calls),
        ("seed", &arguments.seed),
    ];
    let scenario = source::scenario(&arguments.scenario, &arguments.set, &flags)?;
    if scenario.network.nodes() < 2 {
        return Err(FieldError::OneNode(scenario.network.ranks).into());
    }
    fields::check(&scenario)?;
    if arguments.show {
        return Ok(file::write(&scenario));
    }
    let rows = arguments.flow.iter().map(|&flow| run(&scenario, flow));
    let rows = rows.collect::<Result<Vec<_>, _>>()?;
    let print = if arguments.json { output::json } else { output::table };
    Ok(print(&arguments.scenario.to_string_lossy(), &scenario, &rows))
}

fn run(scenario: &Scenario, flow: Flow) -> Result<Row, Error> {
    let (name, mode) = match flow {
        Flow::Off => ("off", FlowMode::Off),
        Flow::Tokens => ("tokens", FlowMode::Tokens),
        Flow::Rtt => ("rtt", FlowMode::Rtt),
    };
    let settings = scenario.settings.clone().into_builder().flow(mode).build();
    let settings =
        settings.map_err(|cause| Error::Run("flow", name, Violation::Setup(cause.into())))?;
    let bar = progress_bar(name, PROGRESS_STEPS);
    let mut report = |done: f64| bar.set_position((done * PROGRESS_STEPS as f64) as u64);
    let measured = measure(&Scenario { settings, ..scenario.clone() }, &mut report);
    Ok(Row::new(name, &measured.map_err(|cause| Error::Run("flow", name, cause))?))
}
