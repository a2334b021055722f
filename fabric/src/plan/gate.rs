//! Which nodes a job may have. What cannot be shown to work is refused.

use std::collections::HashSet;

use crate::fault::name_some;
use crate::{Fault, Report, Spec};

/// The fastest node's rate over the slowest's, above which `strict_ib_rates` refuses.
const WIDEST_RATE_RATIO: f64 = 4.0;

/// The reports of the nodes that the job may use, once every report has been verified.
pub(super) fn members(spec: &Spec) -> Result<Vec<&Report>, Fault> {
    if !spec.absent_reports.is_empty() {
        let reason = format!("there is no report in {}", name_some(&spec.absent_reports));
        return Err(Fault::new("fabric_report_missing", reason));
    }
    let mut reported = HashSet::with_capacity(spec.node_reports.len());
    for report in &spec.node_reports {
        report.verify()?;
        if !reported.insert(&report.node_id) {
            let reason = format!("{:?} has more than one report; keep the latest", report.node_id);
            return Err(Fault::new("duplicate_node_id", reason));
        }
    }
    let Some(nodes) = &spec.nodes else { return Ok(spec.node_reports.iter().collect()) };
    if nodes.is_empty() {
        return Err(Fault::new("cluster_empty", "`nodes` lists no node"));
    }
    let unreported: Vec<_> = nodes.iter().filter(|node| !reported.contains(node)).collect();
    if !unreported.is_empty() {
        let is_single = nodes.len() == 1;
        let code =
            if is_single { "fabric_report_missing" } else { "cluster_fabric_reports_incomplete" };
        return Err(Fault::new(code, format!("there is no report of {}", name_some(unreported))));
    }
    let nodes: HashSet<_> = nodes.iter().collect();
    Ok(spec.node_reports.iter().filter(|report| nodes.contains(&report.node_id)).collect())
}

/// A warning if the nodes' rates differ, or a refusal if the spec is strict and they differ much.
pub(super) fn compare_rates(spec: &Spec, nodes: &[&Report]) -> Result<Option<String>, Fault> {
    let by_rate = |a: &&&Report, b: &&&Report| a.working_rate().total_cmp(&b.working_rate());
    let (Some(slowest), Some(fastest)) =
        (nodes.iter().min_by(by_rate), nodes.iter().max_by(by_rate))
    else {
        return Ok(None);
    };
    let (low, high) = (slowest.working_rate(), fastest.working_rate());
    let reason =
        format!("{:?} has {low} Gb/s, and {:?} has {high}", slowest.node_id, fastest.node_id);
    if spec.strict_ib_rates && high > WIDEST_RATE_RATIO * low {
        return Err(Fault::new("ib_rate_mismatch", reason));
    }
    Ok((high > low).then(|| format!("heterogeneous_ib_rates: {reason}")))
}
