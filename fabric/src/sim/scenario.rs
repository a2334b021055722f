//! Hypercluster's `nccl` scenario.

use std::fmt;
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};

use super::inventory::FORMAT;
use super::launch::launch;
use super::{Injects, Inventory};
use crate::{Plan, Spec};

/// The steps of a scenario, and whether each gave what it should.
#[derive(Debug, Serialize)]
pub struct Scenario {
    format: u32,
    name: &'static str,
    simulated: bool,
    pub ok: bool,
    steps: Vec<Step>,
}

#[derive(Debug, Serialize)]
struct Step {
    name: &'static str,
    ok: bool,
    summary: String,
    result: Value,
}

/// Plans with both policies, launches under `injects`, and then has three faults caught.
pub fn nccl(injects: &Injects) -> Scenario {
    let spec = |policy, fabric| {
        let spec = json!({
            "job_id": "j", "world_size": 4, "nnodes": 4, "nproc_per_node": 2,
            "policy": policy, "fabric": fabric, "honesty_level": injects.level,
            "node_reports": Inventory::new(injects.seed, 4, 2).node_reports,
        });
        Spec::parse(spec, Path::new("")).expect("the spec is fixed")
    };
    let planned = |name, nodes: usize| {
        let spec = spec(name, "auto");
        let plan = Plan::new(&spec);
        let summary = format!("4 ranks on {} nodes, {}", plan.nodes().len(), plan.graph_digest);
        Step { name, ok: plan.nodes().len() == nodes, summary, result: json!(plan) }
    };
    let launched = |name, injects: Injects, expected: Option<&str>| {
        let outcome = launch(&Plan::new(&spec("pack", "ib")), &injects);
        let ok = outcome.field("failure_code").as_str() == expected
            && *outcome.field("fabric_gate") == f64::from(expected.is_none())
            && (*outcome.field("composite") == 0.0) == expected.is_some();
        Step { name, ok, summary: outcome.to_string(), result: json!(outcome) }
    };
    let clean = Injects { level: injects.level, seed: injects.seed, ..Injects::default() };
    let steps = vec![
        planned("pack", 2),
        planned("spread", 4),
        launched("launch", *injects, None),
        launched("spoof", Injects { inventory_spoof: true, ..clean }, Some("inventory_spoof")),
        launched(
            "fallback",
            Injects { eth_fallback: true, ..clean },
            Some("forbidden_eth_fallback"),
        ),
        launched("failure", Injects { launch_fail: true, ..clean }, Some("sim_launch_fail")),
    ];
    let ok = steps.iter().all(|step| step.ok);
    Scenario { format: FORMAT, name: "nccl", simulated: true, ok, steps }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |ok| if ok { "passed" } else { "FAILED" };
        for Step { name, ok, summary, .. } in &self.steps {
            writeln!(f, "{}  {name:9}{summary}", word(*ok))?;
        }
        write!(f, "Scenario {} {}. It is simulated: no rank ran.", self.name, word(self.ok))
    }
}
