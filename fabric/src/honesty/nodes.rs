//! Level 0: each node is the planned one, with the pinned program and the ports that it claimed.

use std::collections::BTreeMap;

use super::{NodeCheck, RankCheck, Verdict, audit};
use crate::fault::name_some;
use crate::plan::Placed;
use crate::{Digest, Fabric, Level, Plan};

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
                name_some(unrecognised)
            ));
        }
        if let Some((host, nodes)) = hosts.iter().find(|(_, nodes)| nodes.len() > 1) {
            let nodes = name_some(nodes);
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
}
