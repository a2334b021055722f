//! The results, as a table or as JSON.

use serde::Serialize;
use serde_json::json;
use sidestep::sim::{Measurement, Scenario};
use sidestep_util::units::three_digits;

use crate::sim::fields::{self, Field};
use crate::sim::terminal::columns;

const FORMAT: u32 = 1;

/// One flow mode's result.
#[derive(Serialize)]
pub(super) struct Row {
    flow: &'static str,
    mean_ns: u64,
    bound_ns: u64,
    mean_over_bound: f64,
    worst_over_bound: f64,
    drops_per_call: f64,
    skips_per_call: f64,
    forced_sends_per_call: f64,
    segments_per_call: f64,
    calls_ns: Vec<u64>,
    queue: Option<Queue>,
    moved_bytes: bool,
    death: Option<Death>,
}

#[derive(Serialize)]
struct Queue {
    link: String,
    mean_delay_ns: u64,
    p99_delay_ns: u64,
}

#[derive(Serialize)]
struct Death {
    survivors_failed: usize,
    last_return_ns: u64,
    first_error: Option<String>,
}

impl Row {
    pub(super) fn new(flow: &'static str, measured: &Measurement) -> Self {
        let calls = &measured.calls;
        let (time, bound) =
            calls.iter().fold((0, 0), |sum, call| (sum.0 + call.0.0, sum.1 + call.1.0));
        let ratio = |time: u64, bound: u64| time as f64 / bound.max(1) as f64;
        let per_call = |count: u64| count as f64 / calls.len() as f64;
        Self {
            flow,
            mean_ns: per_call(time) as u64,
            bound_ns: per_call(bound) as u64,
            mean_over_bound: ratio(time, bound),
            worst_over_bound: calls
                .iter()
                .map(|call| ratio(call.0.0, call.1.0))
                .fold(0.0, f64::max),
            drops_per_call: per_call(measured.drops),
            skips_per_call: per_call(measured.skips),
            forced_sends_per_call: per_call(measured.forced_sends),
            segments_per_call: per_call(measured.segments),
            calls_ns: calls.iter().map(|(time, _)| time.0).collect(),
            queue: measured.queue_delay.map(|delay| Queue {
                link: delay.hop.to_string(),
                mean_delay_ns: delay.mean.0,
                p99_delay_ns: delay.p99.0,
            }),
            moved_bytes: measured.moved_bytes,
            death: measured.aftermath.as_ref().map(|aftermath| Death {
                survivors_failed: aftermath.errors.len(),
                last_return_ns: aftermath.took.0,
                first_error: aftermath.errors.first().map(ToString::to_string),
            }),
        }
    }

    fn cells(&self) -> Vec<String> {
        let count = |count: f64| format!("{count:.*}", usize::from(count > 0.0 && count < 10.0));
        let mut cells = vec![
            self.flow.into(),
            three_digits(self.mean_ns),
            format!("{:.2}", self.mean_over_bound),
            format!("{:.2}", self.worst_over_bound),
            count(self.drops_per_call),
            count(self.skips_per_call),
            count(self.forced_sends_per_call),
        ];
        if let Some(queue) = &self.queue {
            cells.extend([queue.mean_delay_ns, queue.p99_delay_ns].map(three_digits));
            cells.push(queue.link.clone());
        }
        cells
    }
}

pub(super) fn json(name: &str, scenario: &Scenario, rows: &[Row]) -> String {
    let fields = fields::as_json(scenario);
    format!(
        "{:#}\n",
        json!({ "format": FORMAT, "scenario": name, "fields": fields, "results": rows })
    )
}

pub(super) fn table(name: &str, scenario: &Scenario, rows: &[Row]) -> String {
    let show = |name| Field::named(name).map(|field| (field.show)(scenario)).unwrap_or_default();
    let [ranks, rate, block, calls, seed] = ["ranks", "rate", "block", "calls", "seed"].map(show);
    let bound = three_digits(rows.first().map_or(0, |row| row.bound_ns));
    let mut text = format!(
        "{} (simulated): {ranks} ranks, {rate}, {block} blocks, seed {seed}\n\
         Timed calls: {calls}. The busiest link needs {bound}. Counts are per call.\n\n",
        name.escape_debug()
    );
    let heading = [
        "flow",
        "mean",
        "mean/bound",
        "worst/bound",
        "drops",
        "skips",
        "forced",
        "queue mean",
        "queue p99",
        "at link",
    ];
    let mut lines = vec![heading.map(String::from).to_vec()];
    lines.extend(rows.iter().map(Row::cells));
    text += &columns(&lines);
    for (flow, death) in rows.iter().filter_map(|row| Some((row.flow, row.death.as_ref()?))) {
        text += &match &death.first_error {
            Some(error) => format!(
                "\n{flow}: within {} of the death, {} of the survivors failed: {error}",
                three_digits(death.last_return_ns),
                death.survivors_failed
            ),
            None => format!("\n{flow}: by the time of the death, no rank needed the dead one"),
        };
    }
    if text.ends_with('\n') { text } else { text + "\n" }
}
