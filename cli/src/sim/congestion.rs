//! `sidestep sim congestion`: one scenario in each flow mode.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::{Value, json};
use sidestep::FlowMode;
use sidestep::sim::{Measurement, Scenario, Violation, measure};
use sidestep_util::syntax::{OneOf, Syntax};
use sidestep_util::units::three_digits;

use super::source::{self, Common};
use super::{fields, file, output};
use crate::print::{self, Outcome};

const PROGRESS_STEPS: u64 = 1000;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// One of the scenarios below, or a scenario file
    #[arg(default_value = "incast")]
    scenario: PathBuf,
    #[command(flatten)]
    common: Common,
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
    /// The flow modes to compare
    #[arg(long, value_name = "MODES", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "off,tokens,rtt", value_parser = ["off", "tokens", "rtt"])]
    flow: Vec<String>,
}

/// One flow mode's result.
struct Row {
    flow: String,
    measured: Measurement,
}

pub(super) fn main(arguments: &Arguments) -> Outcome {
    let Arguments { scenario: source, common, rate, queue, block, calls, flow } = arguments;
    let flags = [("rate", rate), ("queue", queue), ("block", block), ("calls", calls)];
    let scenario = source::scenario(source, common, &flags).map_err(print::bad_input)?;
    fields::check_has_network(&scenario).map_err(print::bad_input)?;
    fields::check(&scenario).map_err(print::bad_input)?;
    if common.show {
        return print::line(file::write(&scenario).trim_end(), ExitCode::SUCCESS);
    }
    let mut rows = Vec::new();
    for flow in flow.iter().map(|name| name.to_lowercase()) {
        let measured = run(&scenario, &flow).map_err(|cause| {
            print::failure(format_args!("the simulation with flow `{flow}` failed: {cause}"))
        })?;
        rows.push(Row { flow, measured });
    }
    let text = match common.json {
        true => output::json(source, &scenario, Vec::from_iter(rows.iter().map(Row::json))),
        false => table(&source.to_string_lossy(), &scenario, &rows),
    };
    print::line(text.trim_end(), ExitCode::SUCCESS)
}

fn run(scenario: &Scenario, flow: &str) -> Result<Measurement, Violation> {
    let mode = OneOf(&FlowMode::NAMES).read(flow.as_ref()).expect("clap takes only these");
    let settings = scenario.settings.clone().into_builder().flow(mode).build();
    let settings = settings.map_err(|cause| Violation::Setup(cause.into()))?;
    let bar = output::progress_bar(flow, PROGRESS_STEPS);
    let mut report = |done: f64| bar.set_position((done * PROGRESS_STEPS as f64) as u64);
    measure(&Scenario { settings, ..scenario.clone() }, &mut report)
}

impl Row {
    fn per_call(&self, count: u64) -> f64 {
        count as f64 / self.measured.calls.len() as f64
    }

    /// The calls' times, and their bounds.
    fn totals(&self) -> [u64; 2] {
        let calls = self.measured.calls.iter();
        calls.fold([0, 0], |[times, bounds], (time, bound)| [times + time.0, bounds + bound.0])
    }

    fn means(&self) -> [u64; 2] {
        self.totals().map(|total| self.per_call(total) as u64)
    }

    /// Time over bound: the mean, and the worst.
    fn ratios(&self) -> [f64; 2] {
        let ratio = |[time, bound]: [u64; 2]| time as f64 / bound.max(1) as f64;
        let each = self.measured.calls.iter().map(|(time, bound)| ratio([time.0, bound.0]));
        [ratio(self.totals()), each.fold(0.0, f64::max)]
    }

    fn json(&self) -> Value {
        let (measured, [time, bound], [mean, worst]) =
            (&self.measured, self.means(), self.ratios());
        json!({
            "flow": self.flow,
            "mean_ns": time,
            "bound_ns": bound,
            "mean_over_bound": mean,
            "worst_over_bound": worst,
            "drops_per_call": self.per_call(measured.drops),
            "skips_per_call": self.per_call(measured.skips),
            "forced_sends_per_call": self.per_call(measured.forced_sends),
            "segments_per_call": self.per_call(measured.segments),
            "calls_ns": Vec::from_iter(measured.calls.iter().map(|(time, _)| time.0)),
            "queue": measured.queue_delay.map(|delay| json!({
                "link": delay.hop.to_string(),
                "mean_delay_ns": delay.mean.0,
                "p99_delay_ns": delay.p99.0,
            })),
            "moved_bytes": measured.moved_bytes,
            "death": measured.aftermath.as_ref().map(|aftermath| json!({
                "survivors_failed": aftermath.errors.len(),
                "last_return_ns": aftermath.took.0,
                "first_error": aftermath.errors.first().map(ToString::to_string),
            })),
        })
    }

    fn cells(&self) -> Vec<String> {
        let Measurement { drops, skips, forced_sends, queue_delay, .. } = self.measured;
        let count = |count: f64| format!("{count:.*}", usize::from(count > 0.0 && count < 10.0));
        let mut cells = vec![self.flow.clone(), three_digits(self.means()[0])];
        cells.extend(self.ratios().map(|ratio| format!("{ratio:.2}")));
        cells.extend([drops, skips, forced_sends].map(|total| count(self.per_call(total))));
        if let Some(delay) = queue_delay {
            cells.extend([delay.mean.0, delay.p99.0].map(three_digits));
            cells.push(delay.hop.to_string());
        }
        cells
    }
}

fn table(name: &str, scenario: &Scenario, rows: &[Row]) -> String {
    let [ranks, rate, block, calls, seed] =
        ["ranks", "rate", "block", "calls", "seed"].map(|name| fields::show(scenario, name));
    let bound = three_digits(rows.first().map_or(0, |row| row.means()[1]));
    let mut text = format!(
        "{} (simulated): {ranks} ranks, {rate}, {block} blocks, seed {seed}\n\
         Timed calls: {calls}. The busiest link needs {bound}. Counts are per call.\n\n",
        name.escape_debug()
    );
    let heading =
        "flow,mean,mean/bound,worst/bound,drops,skips,forced,queue mean,queue p99,at link";
    let mut lines = vec![heading.split(',').map(String::from).collect()];
    lines.extend(rows.iter().map(Row::cells));
    text += &output::columns(&lines);
    for Row { flow, measured } in rows {
        let Some(aftermath) = &measured.aftermath else { continue };
        text += &match aftermath.errors.first() {
            Some(error) => format!(
                "\n{flow}: within {} of the death, {} of the survivors failed: {error}",
                three_digits(aftermath.took.0),
                aftermath.errors.len()
            ),
            None => format!("\n{flow}: by the time of the death, no rank needed the dead one"),
        };
    }
    text
}
