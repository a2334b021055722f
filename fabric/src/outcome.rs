//! The result of a launch, with Hypercluster's fields.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::honesty::Verdict;
use crate::plan::PLANNER_VERSION;
use crate::{Digest, Fabric, Fault, Plan};

const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// Every rank ended well, and every check passed.
    Succeeded,
    /// It was refused, a rank failed, or a check did.
    Failed,
    Timeout,
}

/// A result as it is stored: a JSON object that its `result_digest` covers.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome(Value);

impl Outcome {
    /// `abort` is what refused or stopped the job, and `facts` are further fields.
    pub(crate) fn new(
        plan: &Plan<'_>,
        verdict: Verdict,
        abort: Option<Fault>,
        facts: Value,
    ) -> Self {
        let spec = plan.spec();
        let is_timeout = abort.as_ref().is_some_and(|fault| fault.code == "timeout");
        let faults: Vec<_> = abort.iter().chain(&verdict.faults).collect();
        let status = match faults[..] {
            [] => Status::Succeeded,
            _ if is_timeout => Status::Timeout,
            _ => Status::Failed,
        };
        let integrity_fail = !verdict.faults.is_empty();
        let was_unchecked = facts["program_started"] == false;
        let gate = f64::from(status != Status::Failed && !integrity_fail && !was_unchecked);
        // A failed check may be why the job stopped.
        let reasons = abort.iter().chain(verdict.faults.first()).map(|fault| &*fault.reason);
        let reason = Vec::from_iter(reasons).join("; ");
        let correctness = f64::from(faults.is_empty());
        let efficiency = verdict.metrics.as_ref().and_then(|metrics| metrics.efficiency);
        let efficiency = correctness * efficiency.unwrap_or(1.0);
        let artifact = json!({"label": "fabric_artifact", "payload": {
            "planner_version": PLANNER_VERSION,
            "graph_digest": plan.graph_digest,
            "status": status,
            "metrics": verdict.metrics,
            "rank_count": plan.nodes().iter().map(|node| node.ranks).sum::<usize>(),
        }});
        let nodes = plan.nodes().iter().map(|node| {
            json!({"node_id": node.report.node_id, "report_digest": node.report.digest(), "ranks": node.ranks})
        });
        let mut result = json!({
            "format": FORMAT,
            "launcher_version": "fabric-launcher.v1",
            "job_id": spec.job_id,
            "status": status,
            "failure_code": faults.first().map(|fault| fault.code),
            "reason": if faults.is_empty() { "every rank ended well" } else { &reason },
            "warnings": Vec::from_iter(plan.warnings.iter().chain(&verdict.warnings)),
            "metrics": verdict.metrics,
            "fabric_gate": gate,
            "composite": gate * efficiency,
            "score_factors": {
                "correctness": correctness,
                "efficiency": efficiency,
                "fabric_gate": gate,
                "tee_bonus": 1.0,
                "composite": gate * efficiency,
                "reason_codes": Vec::from_iter(faults.iter().map(|fault| fault.code)),
                "required_transport": (spec.fabric == Fabric::Ib).then_some("ib"),
                "actual_transport": verdict.actual_transport,
            },
            "integrity_fail": integrity_fail,
            "world_size": spec.world_size,
            "honesty_level": spec.honesty_level,
            "nodes": Vec::from_iter(nodes),
            "rescanned_nodes": verdict.rescanned_nodes,
            "bytes_by_transport": verdict.bytes_by_transport,
            "graph_digest": plan.graph_digest,
            "bundle_digest": plan.bundle_digest(),
            "fabric_artifact_digest": Digest::of_json(artifact),
            "rank_progress_digests": verdict.rank_progress_digests,
            "nccl_debug_excerpt_digest": null,
        });
        for (name, value) in facts.as_object().into_iter().flatten() {
            result[name] = value.clone();
        }
        result["result_digest"] = json!(Digest::of_json(result.clone()));
        Self(result)
    }

    /// Takes a stored result, if it is as it was written.
    pub(crate) fn verify(stored: Value) -> Option<Self> {
        let mut covered = stored.clone();
        let digest = covered.as_object_mut()?.remove("result_digest")?;
        (digest == json!(Digest::of_json(covered))).then_some(Self(stored))
    }

    pub fn status(&self) -> Status {
        Status::deserialize(&self.0["status"]).unwrap_or(Status::Failed)
    }

    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.0["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    pub(crate) fn field(&self, name: &str) -> &Value {
        &self.0[name]
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |name| self.field(name).as_str().unwrap_or_default();
        write!(
            f,
            "{}, gate {}",
            text("status"),
            self.field("fabric_gate").as_f64().unwrap_or(0.0)
        )?;
        if self.status() != Status::Succeeded {
            return write!(f, " ({}): {}", text("failure_code"), text("reason"));
        }
        match self.field("metrics")["allreduce_gbps"].as_f64() {
            Some(gbps) => write!(f, ", probe at {gbps:.2} Gb/s"),
            None => Ok(()),
        }
    }
}
