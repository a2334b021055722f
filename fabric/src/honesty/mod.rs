//! Holds what the nodes and ranks really did against what the reports claim.
//!
//! Ranks only gather evidence. The verdict does no I/O, so real and simulated launches are
//! judged by the same code.

pub(crate) mod audit;
mod evidence;
mod probe;
pub(crate) mod program;
#[cfg(test)]
mod tests;
mod transport;
mod world;

use std::collections::BTreeMap;

pub(crate) use evidence::{NodeCheck, RankCheck};
pub use evidence::{Pairs, Probe, Traffic};
pub use probe::ITERATIONS;
pub(crate) use probe::Metrics;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::input::{FieldError, Parsed, is_same, one_of};
use crate::plan::Placed;
use crate::{Digest, Fabric, Fault, Plan};

/// How much is checked. Each level includes those below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// The program is the allowed one, and the bytes take the promised transport.
    L0,
    /// A fixed allreduce is about as fast as the reports claim.
    #[default]
    L1,
    /// Each two ranks agree on the data that passed between them.
    L2,
    /// A sample of the nodes is scanned again.
    L4,
}

impl Level {
    pub(crate) fn parse(value: Value) -> Parsed<Self> {
        if value.as_str().is_some_and(|name| is_same(name, "l3")) {
            return Err(FieldError::new(
                "l3 needs a quote from TEE hardware, which Sidestep can neither get nor verify; \
                 choose l0, l1, l2 or l4",
            ));
        }
        one_of(&[Self::L0, Self::L1, Self::L2, Self::L4])(value)
    }
}

/// What the evidence shows so far. Any fault closes the gate.
#[derive(Debug, Default)]
pub(crate) struct Verdict {
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
    pub metrics: Option<Metrics>,
    pub rank_progress_digests: Vec<Digest>,
    pub rescanned_nodes: Vec<String>,
    /// The program's bytes, over all ranks.
    pub bytes_by_transport: BTreeMap<String, u64>,
    pub actual_transport: Option<&'static str>,
}

impl Verdict {
    /// Judges what was gathered before the program starts: one check for each rank, in rank order.
    pub(crate) fn on_checks(&mut self, plan: &Plan<'_>, pinned: Digest, checks: &[RankCheck]) {
        let (mut rest, mut hosts, mut unrecognised) = (checks, BTreeMap::new(), Vec::new());
        for node in plan.nodes() {
            let own = rest.split_off(..node.ranks).expect("each rank has a check");
            self.on_node(plan, node, pinned, own);
            hosts.entry(&own[0].host).or_insert_with(Vec::new).push(&node.report.node_id);
            unrecognised.extend((!own[0].is_recognised).then_some(&node.report.node_id));
        }
        if !unrecognised.is_empty() {
            self.warnings.push(format!(
                "the reports of {} have no host name to compare; scan them again",
                crate::gate::name_some(unrecognised)
            ));
        }
        if let Some((host, nodes)) = hosts.iter().find(|(_, nodes)| nodes.len() > 1) {
            let nodes = crate::gate::name_some(nodes);
            self.warnings.push(format!("{nodes} all have the host name {host:?}"));
        }
        if plan.spec().honesty_level >= Level::L1 {
            self.on_probe(plan, checks);
        }
    }

    fn on_node(&mut self, plan: &Plan<'_>, node: &Placed<'_>, pinned: Digest, ranks: &[RankCheck]) {
        let (id, host) = (&node.report.node_id, &ranks[0].host);
        if let Some(stray) = ranks.iter().find(|rank| rank.host != *host) {
            let reason = format!("the ranks of {id:?} started on {host:?} and on {:?}", stray.host);
            self.fail("placement_mismatch", reason);
        }
        let Some(NodeCheck { program, found, is_rescan }) = &ranks[0].node else {
            return self.fail("evidence_missing", format!("{id:?} was not checked"));
        };
        match program {
            Ok(digest) if *digest == pinned => {}
            Ok(digest) => self.fail(
                "image_digest_mismatch",
                format!("on {id:?} the program is {digest}, not {pinned}"),
            ),
            Err(cause) => self.fail(
                "image_digest_mismatch",
                format!("on {id:?} the program cannot be read: {cause}"),
            ),
        }
        let Some(found) = found else { return };
        if node.report.has_ib() && !found.has_ib() {
            let reason = format!("{id:?} has no active RDMA port, though its report claims one");
            self.fail("inventory_spoof", &*reason);
            self.fail("claimed_ib_absent_at_launch", &*reason);
            if plan.spec().fabric == Fabric::Ib {
                self.fail("missing_ib", reason);
            }
        }
        if *is_rescan {
            self.rescanned_nodes.push(id.clone());
            if let Some(shortfall) = audit::shortfall(node.report, found) {
                self.fail("inventory_spoof", format!("on {id:?}, {shortfall}"));
            }
        }
    }

    /// Keeps the first fault of each kind, as a large job could have thousands.
    pub(crate) fn fail(&mut self, code: &'static str, reason: impl Into<String>) {
        if self.faults.iter().all(|fault| fault.code != code) {
            self.faults.push(Fault::new(code, reason));
        }
    }
}
