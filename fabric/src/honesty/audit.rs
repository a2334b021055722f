//! Level 4: scans a sample of the nodes again.

use std::collections::HashSet;

use crate::{Digest, Plan, Report, topology};

/// The ids of the nodes to scan, which depend only on the seed and on the nodes in use.
pub(crate) fn sample<'a>(plan: &Plan<'a>, seed: u64) -> HashSet<&'a str> {
    let mut ids: Vec<_> = plan.nodes().iter().map(|node| &*node.report.node_id).collect();
    let count = plan.spec().audit_nodes.unwrap_or((ids.len() as f64).sqrt().ceil() as usize);
    ids.sort_by_cached_key(|id| Digest::of_sorted(&(seed, id)));
    ids.into_iter().take(count).collect()
}

/// Something that a report claims and a scan does not find. Having more is no fault.
pub(super) fn shortfall(claimed: &Report, found: &Report) -> Option<String> {
    for port in claimed.working_ports() {
        let name = format!("{} port {}", port.name, port.port);
        let mut ports = found.working_ports();
        let Some(now) = ports.find(|now| (&now.name, now.port) == (&port.name, port.port)) else {
            return Some(format!("{name} is not active"));
        };
        if now.rate_gbps < port.rate_gbps {
            return Some(format!("{name} has {} Gb/s, not {}", now.rate_gbps, port.rate_gbps));
        } else if port.guid.is_some() && now.guid != port.guid {
            return Some(format!("{name} is another adapter than the one reported"));
        } else if port.gid_index.is_some() && now.gid_index != port.gid_index {
            return Some(format!("the GID table of {name} has changed"));
        }
    }
    let links = |report: &Report| -> Vec<Vec<String>> {
        let rows = topology::rows(&report.gpu_gpu_topo_matrix);
        rows.map(|row| row.take(claimed.gpus()).map(String::from).collect()).collect()
    };
    if found.gpus() < claimed.gpus() {
        return Some(format!("there are {} GPUs, not {}", found.gpus(), claimed.gpus()));
    }
    (!links(found).starts_with(&links(claimed)))
        .then(|| "the links between GPUs have changed".into())
}
