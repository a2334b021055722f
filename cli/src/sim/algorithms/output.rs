//! The sweep, as a table or as JSON.

use serde_json::{Map, Value, json};
use sidestep::sim::{Cost, Scenario};
use sidestep_util::syntax::Syntax;
use sidestep_util::units::{Bytes, three_digits};

use super::row::{Contender, Row};
use crate::sim::fields::{self, ALGORITHMS, Field};
use crate::sim::terminal::columns;

const FORMAT: u32 = 1;
const NOT_RUN: &str = "-";

pub(super) fn json(name: &str, scenario: &Scenario, rows: &[Row]) -> String {
    let entry = |(contender, cost): &(Contender, Cost)| {
        let figures = json!({
            "mean_ns": cost.time.0,
            "operations_per_rank": cost.operations,
            "most_connections": cost.links,
            "most_library_bytes": cost.library_bytes,
        });
        (contender.name().into(), figures)
    };
    let result = |row: &Row| {
        json!({
            "block": row.block,
            "algorithms": row.costs.iter().map(entry).collect::<Map<_, _>>(),
            "auto": ALGORITHMS.show(&row.automatic),
            "auto_over_best": row.automatic_over_best(),
        })
    };
    let (fields, results): (_, Value) =
        (fields::as_json(scenario), rows.iter().map(result).collect());
    format!(
        "{:#}\n",
        json!({ "format": FORMAT, "scenario": name, "fields": fields, "results": results })
    )
}

pub(super) fn table(
    name: &str,
    scenario: &Scenario,
    contenders: &[Contender],
    rows: &[Row],
) -> String {
    let show = |name| Field::named(name).map(|field| (field.show)(scenario)).unwrap_or_default();
    let [ranks, per_node, rate, seed] = ["ranks", "ranks per node", "rate", "seed"].map(show);
    let names = contenders.iter().map(|contender| contender.name());
    let heading = ["block"].into_iter().chain(names).chain(["auto", "auto/best"]);
    let mut lines = vec![heading.map(String::from).collect()];
    lines.extend(rows.iter().map(|row| cells(row, contenders)));
    let mut text = format!(
        "{} (simulated): {ranks} ranks, {per_node} to a node, {rate}, seed {seed}\n\n{}",
        name.escape_debug(),
        columns(&lines)
    );
    if rows.iter().any(|row| row.costs.len() < contenders.len()) {
        text += "\n-: not run, as it took twice as long as direct exchange with shorter blocks\n";
    }
    text
}

fn cells(row: &Row, contenders: &[Contender]) -> Vec<String> {
    let mut cells = vec![Bytes(row.block as u64).exact()];
    cells.extend(contenders.iter().map(|contender| {
        let found = row.costs.iter().find(|(other, _)| other == contender);
        found.map_or(NOT_RUN.into(), |(_, cost)| three_digits(cost.time.0))
    }));
    cells.push(ALGORITHMS.show(&row.automatic));
    cells.push(row.automatic_over_best().map_or(NOT_RUN.into(), |ratio| format!("{ratio:.2}")));
    cells
}
