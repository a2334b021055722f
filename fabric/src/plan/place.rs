//! Pack and spread.

use std::cmp::Reverse;

use crate::fault::name_some;
use crate::{Fabric, Fault, Policy, Report, Spec, topology};

/// A node, and how many consecutive ranks it gets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed<'a> {
    pub report: &'a Report,
    pub ranks: usize,
}

/// The nodes to use, in rank order. There is a placement whenever the nodes that pass the gate can
/// hold the job.
pub(super) fn place<'a>(
    spec: &Spec,
    members: Vec<&'a Report>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Placed<'a>>, Fault> {
    let (passed, barred): (Vec<_>, Vec<_>) = members.iter().partition(|node| passes(spec, node));
    let most_nodes = if spec.fabric == Fabric::NvlinkOnly { 1 } else { spec.nnodes };
    if room(spec, &passed, most_nodes) < spec.world_size {
        return Err(explain(spec, &members, &barred));
    }
    if spec.fabric == Fabric::Ib && !barred.is_empty() {
        warnings.push(format!("left out, with no active RDMA port: {}", names(&barred)));
    }
    // At first `ranks` is what each node could take.
    let candidates =
        passed.into_iter().map(|report| Placed { report, ranks: capacity(spec, report) });
    let candidates = candidates.filter(|node| node.ranks > 0).collect();
    let mut nodes = match spec.policy {
        Policy::Pack => pack(candidates, spec.world_size),
        Policy::Spread => spread(candidates, spec.world_size, most_nodes),
    };
    nodes.retain(|node| node.ranks > 0);
    Ok(nodes)
}

fn passes(spec: &Spec, node: &Report) -> bool {
    match spec.fabric {
        Fabric::Auto | Fabric::Eth => true,
        Fabric::Ib => node.has_ib(),
        Fabric::NvlinkOnly => topology::is_nvlinked(&node.gpu_gpu_topo_matrix, spec.world_size),
    }
}

fn capacity(spec: &Spec, node: &Report) -> usize {
    if spec.needs_gpus { spec.nproc_per_node.min(node.gpus()) } else { spec.nproc_per_node }
}

/// How many ranks the largest `most_nodes` of these nodes hold.
fn room(spec: &Spec, nodes: &[&Report], most_nodes: usize) -> usize {
    let mut capacities: Vec<_> = nodes.iter().map(|node| capacity(spec, node)).collect();
    capacities.sort_unstable();
    capacities.iter().rev().take(most_nodes).sum()
}

fn names(nodes: &[&Report]) -> String {
    name_some(nodes.iter().map(|node| &node.node_id))
}

/// The gate is blamed only if it is the gate that stands in the way.
fn explain(spec: &Spec, members: &[&Report], barred: &[&Report]) -> Fault {
    let Spec { world_size, nnodes, .. } = *spec;
    let in_all = room(spec, members, nnodes);
    let fits = in_all >= world_size;
    match spec.fabric {
        Fabric::Ib if members.is_empty() => {
            Fault::new("missing_ib", "fabric `ib` needs the nodes' reports, and there are none")
        }
        Fabric::Ib if fits || barred.len() == members.len() => {
            Fault::new("missing_ib", format!("there is no active RDMA port on {}", names(barred)))
        }
        Fabric::NvlinkOnly if room(spec, members, 1) >= world_size => Fault::new(
            "missing_nvlink",
            format!("NVLink does not join each two of {world_size} GPUs on {}", names(barred)),
        ),
        Fabric::NvlinkOnly if fits => Fault::new(
            "nvlink_spans_nodes",
            format!("NVLink stays within a node, and no node holds {world_size} ranks"),
        ),
        _ => {
            let hint = match in_all {
                _ if members.is_empty() => "; node_reports is empty",
                0 => "; none has a GPU, so for a job on CPUs set \"needs_gpus\": false",
                _ => "",
            };
            let nodes = nnodes.min(members.len());
            let hold = if nodes == 1 { "node holds" } else { "nodes hold" };
            let reason = format!("{nodes} {hold} {in_all} of the {world_size} ranks{hint}");
            Fault::new("capacity_insufficient", reason)
        }
    }
}

/// More GPUs never mean less capacity, so this order also uses the fewest nodes.
fn pack(candidates: Vec<Placed<'_>>, world_size: usize) -> Vec<Placed<'_>> {
    let merit = |node: &Report| {
        let score = topology::score(&node.gpu_gpu_topo_matrix);
        (node.gpus(), score, node.has_ib(), node.ib_rate_gbps.unwrap_or(0.0))
    };
    let mut ranked: Vec<_> =
        candidates.into_iter().map(|node| (merit(node.report), node)).collect();
    ranked.sort_unstable_by(|(one, a), (other, b)| {
        let by_merit = other.partial_cmp(one).expect("JSON has no NaN");
        by_merit.then_with(|| a.report.node_id.cmp(&b.report.node_id))
    });
    let mut left = world_size;
    let mut nodes = Vec::new();
    for (_, node) in ranked {
        let ranks = node.ranks.min(left);
        left -= ranks;
        nodes.push(Placed { ranks, ..node });
    }
    nodes
}

fn spread(
    mut candidates: Vec<Placed<'_>>,
    world_size: usize,
    most_nodes: usize,
) -> Vec<Placed<'_>> {
    candidates.sort_unstable_by_key(|node| &node.report.node_id);
    let mut spare = candidates.split_off(most_nodes.min(candidates.len()));

    // If the first nodes by name are too small, the smallest give way to the largest spare ones.
    let mut room: usize = candidates.iter().map(|node| node.ranks).sum();
    candidates.sort_by_key(|node| Reverse(node.ranks));
    spare.sort_by_key(|node| Reverse(node.ranks));
    for (small, large) in candidates.iter_mut().rev().zip(spare) {
        if room >= world_size {
            break;
        }
        room = room - small.ranks + large.ranks;
        *small = large;
    }
    candidates.sort_unstable_by_key(|node| &node.report.node_id);

    let mut nodes: Vec<_> = candidates.iter().map(|&node| Placed { ranks: 0, ..node }).collect();
    let (mut open, mut left) = (Vec::from_iter(0..nodes.len()), world_size);
    while left > 0 {
        open.truncate(left);
        left -= open.len();
        open.retain(|&index| {
            nodes[index].ranks += 1;
            nodes[index].ranks < candidates[index].ranks
        });
    }
    nodes
}
