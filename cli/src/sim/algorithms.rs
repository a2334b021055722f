//! `sidestep sim algorithms`: each algorithm at each block size, beside the automatic choice.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::{Map, Value, json};
use sidestep::Algorithm;
use sidestep::raw::Form;
use sidestep::sim::{Cost, Scenario, Sweep, Violation, automatic_choice};
use sidestep_util::syntax::Syntax;
use sidestep_util::units::{Bytes, three_digits};

use super::fields::{self, ALGORITHMS, relays};
use super::source::{self, Common};
use super::{file, output};
use crate::print::{self, Outcome};

/// Direct exchange slows down abruptly at its eager limit, which among many ranks is no more than
/// `LONGEST_EAGER`. After that relaying only loses ground, and is dropped when this much slower.
const HOPELESS: u64 = 2;
const LONGEST_EAGER: usize = 2 << 10;
const NOT_RUN: &str = "-";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// One of the scenarios below, or a scenario file
    #[arg(default_value = "full-nodes")]
    scenario: PathBuf,
    #[command(flatten)]
    common: Common,
    /// How many ranks share a node
    #[arg(long, value_name = "N")]
    ranks_per_node: Option<String>,
    /// The bytes from each rank to each other. These replace the fields `block` and `call`
    #[arg(long, value_name = "SIZES", value_delimiter = ',', default_value = "8,64,512,4k,32k")]
    sizes: Vec<String>,
    /// The algorithms to compare. These replace the field `algorithm`
    #[arg(long, value_name = "NAMES", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "direct,put,get,bruck,node")]
    #[arg(value_parser = ["direct", "put", "get", "bruck", "node"])]
    algorithms: Vec<String>,
}

/// One block size.
struct Row {
    block: usize,
    automatic: Algorithm,
    /// Those that were run.
    costs: Vec<(Algorithm, Cost)>,
}

pub(super) fn main(arguments: &Arguments) -> Outcome {
    let (scenario, mut rows) = prepare(arguments).map_err(print::bad_input)?;
    if arguments.common.show {
        return print::line(file::write(&scenario).trim_end(), ExitCode::SUCCESS);
    }
    let is_wanted = |name| arguments.algorithms.iter().any(|it| it.eq_ignore_ascii_case(name));
    // The direct ones come first, as they show when relaying has become hopeless.
    let contenders: Vec<_> = Algorithm::NAMES.into_iter().filter(|it| is_wanted(it.0)).collect();
    for &(name, algorithm) in &contenders {
        run(&scenario, name, algorithm, &mut rows).map_err(|cause| {
            print::failure(format_args!("the simulation with algorithm `{name}` failed: {cause}"))
        })?;
    }
    let text = match arguments.common.json {
        true => output::json(&arguments.scenario, &scenario, Vec::from_iter(rows.iter().map(json))),
        false => table(&arguments.scenario.to_string_lossy(), &scenario, &contenders, &rows),
    };
    print::line(text.trim_end(), ExitCode::SUCCESS)
}

fn prepare(arguments: &Arguments) -> Result<(Scenario, Vec<Row>), String> {
    let flags = [("ranks per node", &arguments.ranks_per_node)];
    let mut scenario = source::scenario(&arguments.scenario, &arguments.common, &flags)?;
    let mut blocks = BTreeSet::new();
    for size in &arguments.sizes {
        fields::assign(&mut scenario, "block", size)?;
        blocks.insert(scenario.block);
    }
    scenario.block = blocks.last().copied().unwrap_or(scenario.block);
    scenario.form = Form::Even;
    if scenario.dead_rank.is_some() {
        return Err("algorithms are timed among live ranks; set `dead rank = none`".into());
    }
    fields::check(&scenario)?;
    let choice = |block| automatic_choice(&scenario.network, block);
    let row = |block| Row { block, automatic: choice(block), costs: Vec::new() };
    let rows = blocks.into_iter().map(row).collect();
    Ok((scenario, rows))
}

fn run(scenario: &Scenario, name: &str, way: Algorithm, rows: &mut [Row]) -> Result<(), Violation> {
    let settings = scenario.settings.clone().into_builder().algorithm(way).build();
    let settings = settings.map_err(|cause| Violation::Setup(cause.into()))?;
    let bar = output::progress_bar(name, rows.len() as u64);
    let mut sweep = Sweep::new(&Scenario { settings, ..scenario.clone() })?;
    let mut is_hopeless = false;
    for row in bar.wrap_iter(rows.iter_mut()) {
        if is_hopeless && row.automatic != way {
            continue;
        }
        let cost = sweep.time(row.block)?;
        let mut direct = row.costs.iter().filter(|(other, _)| !relays(*other));
        is_hopeless = relays(way)
            && row.block > LONGEST_EAGER
            && direct.any(|(_, other)| cost.time.0 > HOPELESS * other.time.0);
        row.costs.push((way, cost));
    }
    Ok(())
}

impl Row {
    fn time(&self, algorithm: Algorithm) -> Option<u64> {
        self.costs.iter().find(|(other, _)| *other == algorithm).map(|(_, cost)| cost.time.0)
    }

    fn automatic_over_best(&self) -> Option<f64> {
        let best = self.costs.iter().map(|(_, cost)| cost.time.0).min()?;
        Some(self.time(self.automatic)?.max(1) as f64 / best.max(1) as f64)
    }
}

fn json(row: &Row) -> Value {
    let entry = |(algorithm, cost): &(Algorithm, Cost)| {
        let figures = json!({
            "mean_ns": cost.time.0,
            "operations_per_rank": cost.operations,
            "most_connections": cost.links,
            "most_library_bytes": cost.library_bytes,
        });
        (ALGORITHMS.show(algorithm), figures)
    };
    json!({
        "block": row.block,
        "algorithms": row.costs.iter().map(entry).collect::<Map<_, _>>(),
        "auto": ALGORITHMS.show(&row.automatic),
        "auto_over_best": row.automatic_over_best(),
    })
}

fn table(name: &str, scenario: &Scenario, ways: &[(&str, Algorithm)], rows: &[Row]) -> String {
    let [ranks, per_node, rate, seed] =
        ["ranks", "ranks per node", "rate", "seed"].map(|name| fields::show(scenario, name));
    let names = ways.iter().map(|(name, _)| *name);
    let heading = ["block"].into_iter().chain(names).chain(["auto", "auto/best"]);
    let mut lines = vec![heading.map(String::from).collect()];
    for row in rows {
        let mut cells = vec![Bytes(row.block as u64).exact()];
        cells.extend(ways.iter().map(|(_, it)| row.time(*it).map_or(NOT_RUN.into(), three_digits)));
        cells.push(ALGORITHMS.show(&row.automatic));
        cells.push(row.automatic_over_best().map_or(NOT_RUN.into(), |ratio| format!("{ratio:.2}")));
        lines.push(cells);
    }
    let mut text = format!(
        "{} (simulated): {ranks} ranks, {per_node} to a node, {rate}, seed {seed}\n\n{}",
        name.escape_debug(),
        output::columns(&lines)
    );
    if rows.iter().any(|row| row.costs.len() < ways.len()) {
        text += "\n-: not run, as it took twice as long as direct exchange with shorter blocks";
    }
    text
}
