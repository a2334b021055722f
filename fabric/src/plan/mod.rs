//! Hypercluster's planner: which rank goes where, and with which settings.

mod environment;
mod gate;
mod hostfile;
mod place;
#[cfg(test)]
mod tests;

use environment::Environment;
pub(crate) use environment::Transport;
pub use hostfile::{Hostfile, Naming};
pub(crate) use place::Placed;
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::fault::name_some;
use crate::{Digest, Fabric, Fault, Policy, Report, Spec};

const FORMAT: u32 = 1;
pub(crate) const PLANNER_VERSION: &str = "fabric-planner.v1";

/// A placement or a refusal. It serializes as `sidestep fabric plan` prints it.
#[derive(Debug, Serialize)]
pub struct Plan<'a> {
    format: u32,
    ok: bool,
    failure_code: Option<&'static str>,
    reason: String,
    pub warnings: Vec<String>,
    planner_version: &'static str,
    pub(crate) graph_digest: Digest,
    policy: Policy,
    fabric: Fabric,
    nnodes_used: usize,
    #[serde(flatten)]
    pub(crate) environment: Environment<'a>,
    rankmap: Rankmap<'a>,
    #[serde(skip)]
    pub(crate) transport: Transport,
}

/// Serializes as one entry for each rank, which is never held in memory.
#[derive(Debug)]
struct Rankmap<'a> {
    spec: &'a Spec,
    nodes: Vec<Placed<'a>>,
}

impl<'a> Plan<'a> {
    pub fn new(spec: &'a Spec) -> Self {
        let mut plan = Self {
            format: FORMAT,
            ok: false,
            failure_code: None,
            reason: "ready".into(),
            warnings: Vec::new(),
            planner_version: PLANNER_VERSION,
            graph_digest: Digest::default(),
            policy: spec.policy,
            fabric: spec.fabric,
            nnodes_used: 0,
            environment: Environment::default(),
            rankmap: Rankmap { spec, nodes: Vec::new() },
            transport: Transport::AutoEth,
        };
        if let Err(Fault { code, reason }) = plan.place(spec) {
            (plan.failure_code, plan.reason) = (Some(code), reason);
            plan.graph_digest = refusal_digest(code);
        }
        plan
    }

    /// Why there is no placement, if there is none.
    pub fn refusal(&self) -> Option<Fault> {
        self.failure_code.map(|code| Fault::new(code, &*self.reason))
    }

    /// The file's text. It fails for a node whose id a launcher could take for anything but a host.
    pub fn hostfile(&self, format: Hostfile, naming: Naming) -> Result<String, Fault> {
        self.nodes().iter().map(|node| format.entry(node, naming)).collect()
    }

    pub(crate) fn spec(&self) -> &'a Spec {
        self.rankmap.spec
    }

    /// In rank order.
    pub(crate) fn nodes(&self) -> &[Placed<'a>] {
        &self.rankmap.nodes
    }

    /// The digest of the reports of the nodes in use.
    pub(crate) fn bundle_digest(&self) -> Digest {
        let entry = |node: &Placed<'_>| json!({"node_id": node.report.node_id, "report_digest": node.report.digest()});
        Digest::of_json(json!({
            "bundle_version": "fabric-report-bundle.v1",
            "job_id": self.spec().job_id,
            "nodes": Vec::from_iter(self.nodes().iter().map(entry)),
        }))
    }

    fn place(&mut self, spec: &'a Spec) -> Result<(), Fault> {
        let Spec { world_size, nnodes, nproc_per_node, .. } = spec;
        if *world_size > nnodes * nproc_per_node {
            let reason = format!(
                "world_size ({world_size}) exceeds nnodes ({nnodes}) times nproc_per_node \
                 ({nproc_per_node})"
            );
            return Err(Fault::new("invalid_world_dimensions", reason));
        }
        let nodes = place::place(spec, gate::members(spec)?, &mut self.warnings)?;
        let reports: Vec<_> = nodes.iter().map(|node| node.report).collect();
        self.transport = Transport::resolve(spec.fabric, &reports);
        if self.transport == Transport::Ib {
            self.warnings.extend(gate::compare_rates(spec, &reports)?);
        } else if self.transport == Transport::AutoEth && reports.iter().any(|it| it.has_ib()) {
            let lacking = name_some(reports.iter().filter(|it| !it.has_ib()).map(|it| &it.node_id));
            self.warnings.push(format!(
                "the job will run over Ethernet, as there is no active RDMA port on {lacking}"
            ));
        }
        self.environment.set(spec, self.transport, &reports);
        if !spec.allow_partial_nodes {
            self.warnings.push("allow_partial_nodes changes nothing: nnodes is a ceiling".into());
        }
        (self.ok, self.nnodes_used, self.rankmap.nodes) = (true, nodes.len(), nodes);
        self.graph_digest = graph_digest(&self.rankmap);
        Ok(())
    }
}

impl Serialize for Rankmap<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        /// In sorted order, for the digest.
        #[derive(Serialize)]
        struct Entry<'a> {
            gpu_index: Option<usize>,
            job_id: &'a str,
            local_rank: usize,
            node_id: &'a str,
            rank: usize,
        }
        let ranks =
            self.nodes.iter().flat_map(|node| (0..node.ranks).map(move |local| (node, local)));
        serializer.collect_seq(ranks.enumerate().map(|(rank, (node, local_rank))| Entry {
            gpu_index: self.spec.needs_gpus.then_some(local_rank),
            job_id: &self.spec.job_id,
            local_rank,
            node_id: &node.report.node_id,
            rank,
        }))
    }
}

fn graph_digest(rankmap: &Rankmap<'_>) -> Digest {
    /// In sorted order.
    #[derive(Serialize)]
    struct Covered<'a> {
        fabric: Fabric,
        nccl_env_version: &'static str,
        nnodes: usize,
        nproc_per_node: usize,
        planner_version: &'static str,
        policy: Policy,
        rankmap: &'a Rankmap<'a>,
        report_digests: Vec<Digest>,
        world_size: usize,
    }
    let Spec { fabric, nnodes, nproc_per_node, policy, world_size, .. } = *rankmap.spec;
    let mut report_digests: Vec<_> = rankmap.spec.node_reports.iter().map(Report::digest).collect();
    report_digests.sort_unstable();
    Digest::of_sorted(&Covered {
        fabric,
        nccl_env_version: environment::VERSION,
        nnodes,
        nproc_per_node,
        planner_version: PLANNER_VERSION,
        policy,
        rankmap,
        report_digests,
        world_size,
    })
}

/// A constant for each kind of refusal, as in Hypercluster.
fn refusal_digest(code: &str) -> Digest {
    Digest::of_bytes(match code {
        "invalid_world_dimensions" => "invalid-dims",
        "capacity_insufficient" => "capacity-insufficient",
        _ => "fabric-mode-reject",
    })
}
