//! `sidestep sim algorithms`: each algorithm at each block size, beside the automatic choice.

mod output;
mod row;

use std::path::PathBuf;

use sidestep::raw::Form;
use sidestep::sim::{Scenario, Sweep, Violation, automatic_choice};

use self::row::{Contender, Row};
use super::error::Error;
use super::fields::{self, Field};
use super::terminal::progress_bar;
use super::{file, source};

/// Direct exchange slows down abruptly at its eager limit, which among many ranks is no more than
/// `LONGEST_EAGER`. After that relaying only loses ground, and is dropped when this much slower.
const HOPELESS: u64 = 2;
const LONGEST_EAGER: usize = 2 << 10;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// One of the scenarios below, or a scenario file
    #[arg(default_value = "full-nodes")]
    scenario: PathBuf,
    /// How many ranks, up to 1024
    #[arg(long, value_name = "N")]
    ranks: Option<String>,
    /// How many of them share a node
    #[arg(long, value_name = "N")]
    ranks_per_node: Option<String>,
    /// The bytes from each rank to each other
    #[arg(long, value_name = "SIZES", value_delimiter = ',', default_value = "8,64,512,4k,32k")]
    sizes: Vec<String>,
    /// The algorithms to compare
    #[arg(long, value_name = "NAMES", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "direct,put,get,bruck,node")]
    algorithms: Vec<Contender>,
    /// Decides all chance: one seed gives one result
    #[arg(long, value_name = "N")]
    seed: Option<String>,
    /// Change any field that --show lists, except block, call and algorithm; may be repeated
    #[arg(long, value_name = "FIELD=VALUE")]
    set: Vec<String>,
    /// Print JSON instead of a table, with each call's operations, connections and memory
    #[arg(long)]
    json: bool,
    /// Print the scenario as a file, and do not run it
    #[arg(long, conflicts_with = "json")]
    show: bool,
}

pub(super) fn main(arguments: &Arguments) -> Result<String, Error> {
    let flags = [
        ("ranks", &arguments.ranks),
        ("ranks per node", &arguments.ranks_per_node),
        ("seed", &arguments.seed),
    ];
    let mut scenario = source::scenario(&arguments.scenario, &arguments.set, &flags)?;
    let mut blocks = Vec::new();
    for size in &arguments.sizes {
        Field::named("block")?.assign(&mut scenario, size)?;
        blocks.push(scenario.block);
    }
    let (blocks, contenders) = (in_order(blocks), in_order(arguments.algorithms.clone()));
    scenario.block = blocks.last().copied().unwrap_or(scenario.block);
    scenario.form = Form::Even;
    if scenario.dead_rank.is_some() {
        return Err(Error::DeathInSweep);
    }
    fields::check(&scenario)?;
    if arguments.show {
        return Ok(file::write(&scenario));
    }
    let row = |block| Row {
        block,
        automatic: automatic_choice(&scenario.network, block),
        costs: Vec::new(),
    };
    let mut rows: Vec<_> = blocks.into_iter().map(row).collect();
    for &contender in &contenders {
        run(&scenario, contender, &mut rows)
            .map_err(|cause| Error::Run("algorithm", contender.name(), cause))?;
    }
    let name = arguments.scenario.to_string_lossy();
    Ok(match arguments.json {
        true => output::json(&name, &scenario, &rows),
        false => output::table(&name, &scenario, &contenders, &rows),
    })
}

fn run(scenario: &Scenario, contender: Contender, rows: &mut [Row]) -> Result<(), Violation> {
    let settings =
        scenario.settings.clone().into_builder().algorithm(contender.algorithm()).build();
    let settings = settings.map_err(|cause| Violation::Setup(cause.into()))?;
    let bar = progress_bar(contender.name(), rows.len() as u64);
    let mut sweep = Sweep::new(&Scenario { settings, ..scenario.clone() })?;
    let mut is_hopeless = false;
    for row in bar.wrap_iter(rows.iter_mut()) {
        if is_hopeless && row.automatic != contender.algorithm() {
            continue;
        }
        let cost = sweep.time(row.block)?;
        let mut direct = row.costs.iter().filter(|(other, _)| !other.relays());
        is_hopeless = contender.relays()
            && row.block > LONGEST_EAGER
            && direct.any(|(_, other)| cost.time.0 > HOPELESS * other.time.0);
        row.costs.push((contender, cost));
    }
    Ok(())
}

fn in_order<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items.dedup();
    items
}
