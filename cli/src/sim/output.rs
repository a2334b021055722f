//! How the simulations show their progress and their results.

use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::{Map, json};
use sidestep::sim::Scenario;

use super::fields::FIELDS;

const FORMAT: u32 = 1;

pub(super) fn json(source: &Path, scenario: &Scenario, results: impl Serialize) -> String {
    let fields = FIELDS.iter().map(|field| (field.name.into(), (field.show)(scenario).into()));
    let (name, fields): (_, Map<_, _>) = (source.to_string_lossy(), fields.collect());
    let all = json!({ "format": FORMAT, "scenario": name, "fields": fields, "results": results });
    format!("{all:#}")
}

/// It draws on stderr, and only if that is a terminal.
pub(super) fn progress_bar(name: &str, steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:6} {wide_bar} {percent:>3}% {elapsed}");
    let bar = ProgressBar::new(steps)
        .with_style(style.expect("the template is fixed"))
        .with_message(name.to_owned())
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}

/// A table whose first column is flush left, and the others flush right.
pub(super) fn columns(lines: &[Vec<String>]) -> String {
    let width =
        |column: usize| lines.iter().flat_map(|line| line.get(column)).map(String::len).max();
    let aligned = |line: &Vec<String>| {
        let cells = line.iter().enumerate().map(|(column, cell)| {
            let width = width(column).unwrap_or(0);
            if column == 0 { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        });
        cells.collect::<Vec<_>>().join("  ") + "\n"
    };
    lines.iter().map(aligned).collect()
}
